// Bytes that repeat. A buffer of any size is filled and checked at the speed of memory, while the
// scalar reference works on one period.
#pragma once

#include <algorithm>
#include <cstring>
#include <span>

#include "tests/simulation/world.hpp"

namespace tutti::simulation {

struct Pattern {
  // Random bytes, of which `key` picks the start.
  static Pattern noise(uint64_t key) {
    static const std::vector<std::byte> bytes = [] {
      Dice dice(0);
      std::vector<std::byte> made(65'521);
      for (std::byte& byte : made) byte = static_cast<std::byte>(dice.below(256));
      return made;
    }();
    return {bytes, key % bytes.size()};
  }

  void fill(std::span<std::byte> buffer) const {
    const size_t head = std::min(buffer.size(), period.size() - phase);
    size_t done = std::min(buffer.size(), period.size());
    std::copy_n(period.data() + phase, head, buffer.data());
    std::copy_n(period.data(), done - head, buffer.data() + head);
    for (; done < buffer.size(); done *= 2) {
      std::copy_n(buffer.data(), std::min(done, buffer.size() - done), buffer.data() + done);
    }
  }

  // The place of the first byte that differs.
  [[nodiscard]] std::optional<size_t> find_difference(std::span<const std::byte> buffer) const {
    if (buffer.empty()) return std::nullopt;
    const std::byte* const data = buffer.data();
    const size_t head = std::min(buffer.size(), period.size() - phase);
    const size_t first = std::min(buffer.size(), period.size());
    if (std::memcmp(data, period.data() + phase, head) == 0 &&
        std::memcmp(data + head, period.data(), first - head) == 0 &&
        std::memcmp(data + first, data, buffer.size() - first) == 0) {
      return std::nullopt;
    }
    size_t at = 0;
    while (data[at] == period[(phase + at) % period.size()]) ++at;
    return at;
  }

  std::span<const std::byte> period;
  size_t phase = 0;
};

}  // namespace tutti::simulation
