// Buffers with guard bytes that detect a write beyond either end, and patterns to fill them with.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "tests/support/reference.hpp"

namespace tutti::testing {

enum class Memory {
  heap,
  mapped,  // from tutti_mem_alloc
  fenced,  // ends at a guard page, so even a read beyond the end faults
};

// Copies share the memory. An empty buffer has a null pointer.
class Buffer {
 public:
  // `skew` shifts the start off its natural alignment. It has no effect on Memory::fenced, whose
  // end is fixed.
  explicit Buffer(size_t size, Memory memory = Memory::heap, size_t skew = 0);

  std::span<std::byte> bytes() const { return bytes_; }
  std::byte* data() const { return bytes_.data(); }
  std::span<std::byte> with_guards() const {
    return {before_.data(), after_.data() + after_.size()};
  }
  bool guards_intact() const;

 private:
  std::shared_ptr<void> owner_;
  std::span<std::byte> before_, bytes_, after_;
};

// Long data repeats a short pattern, so that a slow reference can predict it. The period is a
// prime, so a piece that lands a tile away from its place does not match.
inline constexpr size_t pattern_period = 211;

Bytes random_bytes(uint64_t seed, size_t size = pattern_period);
void fill(std::span<std::byte> bytes, const Bytes& pattern);
bool holds(std::span<const std::byte> bytes, const Bytes& pattern);

}  // namespace tutti::testing
