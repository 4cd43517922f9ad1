#include "tests/support/buffer.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "tests/support/job.hpp"

namespace tutti::testing {
namespace {

constexpr size_t guard_size = 64;
const Bytes guard(guard_size, std::byte{0xa5});

}  // namespace

Buffer::Buffer(size_t size, Memory memory, size_t skew) {
  if (size == 0) return;
  const size_t after = memory == Memory::fenced ? 0 : guard_size;
  size_t total = skew + guard_size + size + after;
  if (memory == Memory::heap) {
    owner_.reset(operator new(total), [](void* start) { operator delete(start); });
  } else if (memory == Memory::mapped) {
    void* mapping = nullptr;
    RANK_OK(tutti_mem_alloc(total, &mapping));
    owner_.reset(mapping, [](void* start) { RANK_OK(tutti_mem_free(start)); });
  } else {
    const size_t page = sysconf(_SC_PAGESIZE);
    total = (total + page - 1) / page * page;
    void* mapping = mmap(nullptr, total + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    RANK_CHECK(mapping != MAP_FAILED && mprotect(mapping, total, PROT_READ | PROT_WRITE) == 0);
    owner_.reset(mapping, [length = total + page](void* start) { munmap(start, length); });
  }
  const auto used =
      std::span(static_cast<std::byte*>(owner_.get()), total).last(guard_size + size + after);
  before_ = used.first(guard_size);
  bytes_ = used.subspan(guard_size, size);
  after_ = used.last(after);
  std::memset(used.data(), static_cast<int>(guard[0]), used.size());
}

bool Buffer::guards_intact() const { return holds(before_, guard) && holds(after_, guard); }

Bytes random_bytes(uint64_t seed, size_t size) {
  std::mt19937_64 random(seed);
  Bytes bytes(size);
  std::ranges::generate(bytes, [&] { return static_cast<std::byte>(random()); });
  return bytes;
}

void fill(std::span<std::byte> bytes, const Bytes& pattern) {
  for (size_t at = 0; at < bytes.size(); at += pattern.size()) {
    std::memcpy(&bytes[at], pattern.data(), std::min(pattern.size(), bytes.size() - at));
  }
}

bool holds(std::span<const std::byte> bytes, const Bytes& pattern) {
  for (size_t at = 0; at < bytes.size(); at += pattern.size()) {
    const size_t size = std::min(pattern.size(), bytes.size() - at);
    if (std::memcmp(&bytes[at], pattern.data(), size) != 0) return false;
  }
  return true;
}

}  // namespace tutti::testing
