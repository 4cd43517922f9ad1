// What a caller asks for, once its arguments have been checked.
#pragma once

#include <memory>
#include <optional>

#include "algorithms/call.hpp"
#include "lib/reduce/factor.hpp"

namespace tutti {

// 1 for each rank that took part in a collective.
using Mask = std::shared_ptr<const std::vector<int32_t>>;

// Below this size, copying a message costs less than waiting for the peer to read it.
inline constexpr size_t min_lent_bytes = 4 << 10;

// How often a graph runs is not known, so a rank that has captured a call has no count of them.
inline constexpr uint64_t unknown_gpu_calls = UINT64_MAX;

struct Block {
  std::byte* data = nullptr;
  size_t count = 0;
};

// A collective. Nothing writes through `in` or `ins`.
struct Operation {
  Call call;
  std::byte* in = nullptr;
  std::byte* out = nullptr;
  // In an uneven form these take the place of `in` and `out`, with a block for each rank. Except in
  // alltoall, they have the same counts.
  std::span<const Block> ins;
  std::span<const Block> outs;
  bool in_place = false;
  std::optional<Factor> factor;
  double timeout = 0;
  std::string_view label;
  // On host memory: how many collectives on CUDA memory this rank had made before.
  uint64_t gpu_calls = unknown_gpu_calls;
  int32_t* mask = nullptr;  // On CUDA memory: tutti_options::active.
};

// The call's count, or in an uneven form the largest count that this rank knows.
inline size_t longest_block(const Operation& operation) {
  if (!operation.call.uneven) return operation.call.count;
  return std::max(std::ranges::max(operation.ins, {}, &Block::count).count,
                  std::ranges::max(operation.outs, {}, &Block::count).count);
}

// In place, the other collectives write to a rank's own block only what is there already.
inline bool overwrites_input(const Operation& operation) {
  const Collective kind = operation.call.collective;
  return operation.in_place && (reduces(kind) || kind == Collective::alltoall);
}

class DeviceEnd;

// A send, a receive or a probe.
struct Transfer {
  enum class Kind : uint8_t { send, receive, probe };

  Kind kind = Kind::send;
  tutti_dtype dtype = TUTTI_UINT8;
  int peer = 0;
  uint64_t tag = 0;
  Block block;
  size_t* probed_count = nullptr;
  tutti_dtype* probed_dtype = nullptr;
  double timeout = 0;
  bool timeout_from_wait = false;
  bool waits_in_kernel = false;
  std::string_view label;
  DeviceEnd* device_end = nullptr;
};

}  // namespace tutti
