// Slots that change hands with the messages in them: whoever receives one keeps it, and sends its
// next message in it.
//
// Writing to memory that a peer has read costs as much as the read, because each cache line must be
// taken back from the peer's core. A slot that this core has just read is already in its cache, so
// between two ranks that exchange data, each line crosses once for each message instead of twice.
// Traffic in one direction soon leaves the sender with no slot, and it then uses its arena.
#pragma once

#include <tutti/transport.hpp>

#include <algorithm>
#include <array>

namespace tutti {

class Shuttles {
 public:
  // Each end provides half. A slot's number is relative to whoever names it: its own come first.
  static constexpr size_t each = 3;
  using Memory = std::array<std::array<std::byte, max_message_bytes>, each>;

  void attach(Memory& mine, Memory& theirs) { memory_ = {&mine, &theirs}; }

  [[nodiscard]] bool has_one() const { return count_ > 0; }
  // The one that came last, which is the warmest.
  size_t take() { return held_[--count_]; }
  void keep(size_t slot) { held_[count_++] = slot; }

  static size_t named_by_peer(uint64_t slot) { return slot < each ? slot + each : slot - each; }
  [[nodiscard]] bool is_away(size_t slot) const {
    return slot < 2 * each && std::count(held_.begin(), held_.begin() + count_, slot) == 0;
  }
  [[nodiscard]] std::byte* data(size_t slot) const {
    return (*memory_[slot / each])[slot % each].data();
  }

 private:
  std::array<Memory*, 2> memory_{};
  std::array<size_t, 2 * each> held_{0, 1, 2};
  size_t count_ = each;
};

}  // namespace tutti
