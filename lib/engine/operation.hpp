// What a caller asks for, once its arguments have been checked.
#pragma once

#include <memory>
#include <optional>

#include "algorithms/call.hpp"

namespace tutti {

// 1 for each rank that took part in a collective.
using Mask = std::shared_ptr<const std::vector<int32_t>>;

// Below this size, copying a message costs less than waiting for the peer to read it.
inline constexpr size_t min_lent_bytes = 4 << 10;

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
  std::optional<double> factor;
  double timeout = 0;
  std::string_view label;
};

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
  std::string_view label;
};

}  // namespace tutti
