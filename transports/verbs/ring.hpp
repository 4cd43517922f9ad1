// The ring buffers that carry a link's records. Each direction has a ring at the reader, and one of
// the same size at the sender, who builds a record at the place that it will have at the reader.
//
// A link starts with small rings, of level 0. On a long path, a sender whose ring is too small asks
// the reader for one of a higher level, and both move on to the new pair. Each level has four times
// the room of the one before, and holds messages four times as large.
#pragma once

#include <algorithm>
#include <optional>

#include "lib/os/lazy_memory.hpp"
#include "transports/verbs/device.hpp"

namespace tutti::verbs {

struct Reference {
  uint64_t address;
  std::array<uint32_t, max_rails> keys;
};

// A record is a Header, and then the message or a Reference to it.
struct Header {
  // The size by which a ring lays the record out.
  [[nodiscard]] size_t size_in_ring() const { return on_gpu != 0 ? sizeof(Reference) : size; }

  uint64_t signature;
  uint32_t size;
  uint32_t on_gpu;  // If not 0, a Reference follows even in a ring that could hold the message.
};

struct RingAddress {
  uint64_t address = 0;  // 0 if there is no ring.
  uint64_t key = 0;
};

struct RingShape {
  static constexpr unsigned max_level = 7;

  // The largest ring has room for `flight_bytes`, and for as much again as a ring of level 2.
  static constexpr RingShape of(unsigned level, size_t flight_bytes) {
    const RingShape first;
    return {level, std::min(first.bytes << 2 * level, flight_bytes / 64 * 64 + 16 * first.bytes),
            std::min(first.largest << 2 * level, max_message_bytes)};
  }

  // Whether a message lies in its record.
  [[nodiscard]] constexpr bool holds(size_t size) const { return size <= largest; }
  [[nodiscard]] constexpr size_t contents_bytes(size_t size) const {
    return sizeof(Header) + (holds(size) ? size : sizeof(Reference));
  }
  // Records share no cache line.
  [[nodiscard]] constexpr size_t record_bytes(size_t size) const {
    return (contents_bytes(size) + 63) / 64 * 64;
  }
  // A record that starts near the end of the ring runs on past it.
  [[nodiscard]] constexpr size_t room() const { return bytes + record_bytes(largest); }

  unsigned level = 0;
  size_t bytes = 96 << 10;
  size_t largest = 17 << 10;  // 16 KiB of data, with room for an envelope.
};

// The reader may hold back the credit for a quarter of a ring. Higher levels scale this.
static_assert(link_depth * RingShape().record_bytes(RingShape().largest) <=
              RingShape().bytes / 4 * 3);

// Link::has_room cannot know that a message is on a GPU, so a Reference must fit wherever any does.
static_assert(RingShape().record_bytes(sizeof(Reference)) == RingShape().record_bytes(0));

struct RingMemory {
  // Throws if the memory cannot be mapped or registered.
  RingMemory(const std::shared_ptr<Device>& device, size_t bytes, Allowance its_allowance = {})
      : allowance(std::move(its_allowance)),
        pages(bytes),
        registration(Registration::require(device, pages.bytes(),
                                           IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)) {}

  Allowance allowance;
  LazyMemory pages;
  std::shared_ptr<Registration> registration;
};

class Ring : public RingShape {
 public:
  Ring(RingShape shape, std::shared_ptr<RingMemory> memory, size_t start)
      : RingShape(shape), memory_(std::move(memory)), data_(memory_->pages.data() + start) {}

  // A ring in memory of its own, or nothing if locked memory is short.
  static std::optional<Ring> try_make(const std::shared_ptr<Device>& device, RingShape shape) {
    Allowance allowance = try_allow(shape.room());
    if (!allowance) return std::nullopt;
    try {
      return Ring(shape, std::make_shared<RingMemory>(device, shape.room(), std::move(allowance)),
                  0);
    } catch (const Failure&) {
      return std::nullopt;
    }
  }

  [[nodiscard]] RingAddress address() const {
    return {reinterpret_cast<uintptr_t>(data_), memory_->registration->remote_key()};
  }
  [[nodiscard]] uint32_t local_key() const { return memory_->registration->local_key(); }

  // Where the next record starts.
  [[nodiscard]] size_t offset() const { return offset_; }
  [[nodiscard]] std::byte* record() const { return data_ + offset_; }
  // Steps over the record of a message of `size` bytes.
  void advance(size_t size) {
    offset_ += record_bytes(size);
    if (offset_ >= bytes) offset_ -= bytes;
  }

 private:
  std::shared_ptr<RingMemory> memory_;
  std::byte* data_;
  size_t offset_ = 0;
};

}  // namespace tutti::verbs
