// The top byte of a host call's signature counts the rank's earlier collectives on CUDA memory.
// Those have a history of their own, so nothing else shows that one rank took host memory for a
// call where another took CUDA memory. A rank that has no such count matches any.
#pragma once

#include "lib/engine/operation.hpp"

namespace tutti {

// The bit below the top byte is clear, so that the count of a pairwise block can be added.
inline constexpr uint64_t hash_bits = (uint64_t{1} << 55) - 1;
inline constexpr int gpu_calls_shift = 56;
inline constexpr uint64_t any_gpu_calls = 0x80;

constexpr uint64_t with_gpu_calls(uint64_t signature, uint64_t gpu_calls) {
  const uint64_t top = gpu_calls == unknown_gpu_calls ? any_gpu_calls : gpu_calls % any_gpu_calls;
  return (signature & hash_bits) | top << gpu_calls_shift;
}

// Another signature for the same call.
constexpr uint64_t salted(uint64_t signature, uint64_t salt) {
  return (mix(signature & hash_bits, salt) & hash_bits) | (signature & ~hash_bits);
}

// How far one signature is above another, whatever their top bytes.
constexpr uint64_t hash_distance(uint64_t from, uint64_t to) { return (to - from) << 8 >> 8; }

constexpr bool gpu_calls_agree(uint64_t one, uint64_t other) {
  return (one | other) >> gpu_calls_shift >= any_gpu_calls || (one ^ other) >> gpu_calls_shift == 0;
}

}  // namespace tutti
