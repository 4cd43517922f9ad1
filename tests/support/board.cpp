// The board is an append-only list in an anonymous shared mapping.
#include "tests/support/board.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <span>
#include <stdexcept>
#include <system_error>

namespace tutti::testing {

template <size_t Capacity>
struct Text {
  void assign(std::string_view text) { size = text.copy(bytes.data(), Capacity); }
  std::string_view view() const { return {bytes.data(), size}; }

  size_t size;
  std::array<char, Capacity> bytes;
};

struct Entry {
  bool has(std::string_view wanted) const { return written && key.view() == wanted; }

  std::atomic<bool> written;
  Text<256> key;
  Text<8192> value;
};

// The mapping's zeros are its initial state, so pages that are never used cost nothing.
struct Board::Shared {
  std::span<const Entry> posted() const {
    return {entries.data(), std::min(taken.load(), entries.size())};
  }

  std::atomic<size_t> taken;
  std::array<Text<512>, 256> notes;
  std::array<Entry, 4096> entries;
};

Board::Board() {
  void* memory =
      mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  shared_ = static_cast<Shared*>(memory);
}

Board::~Board() { munmap(shared_, sizeof(Shared)); }

void Board::post(std::string_view key, std::string_view value) {
  Entry& entry = shared_->entries.at(shared_->taken++);
  entry.key.assign(key);
  entry.value.assign(value);
  if (entry.key.size < key.size() || entry.value.size < value.size()) {
    throw std::length_error("the key or value is too long for the board");
  }
  entry.written = true;
}

int Board::count(std::string_view key) const {
  return static_cast<int>(
      std::ranges::count_if(shared_->posted(), [&](const Entry& entry) { return entry.has(key); }));
}

std::optional<std::string> Board::find(std::string_view key) const {
  for (const Entry& entry : shared_->posted()) {
    if (entry.has(key)) return std::string(entry.value.view());
  }
  return std::nullopt;
}

void Board::set_note(int rank, std::string_view text) { shared_->notes.at(rank).assign(text); }

std::string Board::note(int rank) const { return std::string(shared_->notes.at(rank).view()); }

}  // namespace tutti::testing
