// A quick 64-bit hash for signatures and identifiers. It guards against accidents, not attackers.
#pragma once

#include <cstdint>
#include <string_view>

namespace tutti {

constexpr uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15 + 1;
  hash = (hash ^ (hash >> 32)) * 0xd6e8feb86659fd93;
  return hash ^ (hash >> 29);
}

constexpr uint64_t mix(uint64_t hash, std::string_view text) {
  for (const char character : text) hash = mix(hash, static_cast<uint8_t>(character));
  return mix(hash, text.size());
}

}  // namespace tutti
