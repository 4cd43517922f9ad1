// How a call is cut into tiles. A tile is one slice of every block.
#pragma once

#include "algorithms/call.hpp"

namespace tutti {

struct Tiling {
  size_t tiles = 1;
  // In elements: a block's slice of tile t begins at t * tile_stride + block * block_stride.
  size_t slice = 0;
  size_t tile_stride = 0;
  size_t block_stride = 0;    // Not 0 if the blocks share one buffer, which each tile cuts up anew.
  size_t block_elements = 0;  // In the longest block, over all tiles.
};

// `longest` is the call's count, or in an uneven form the largest count that this rank knows.
// `width` is the size of the widest element that the plan sends.
inline Tiling cut_into_tiles(const Call& call, const Shape& shape, size_t longest, size_t width) {
  // A slice that is long enough is a multiple of this many elements, and so of a cache line.
  constexpr size_t grain = 64;
  const auto divide_up = [](size_t value, size_t by) { return value / by + (value % by != 0); };
  const bool shared = shares_one_buffer(call.collective);
  const size_t blocks = shared ? shape.blocks : 1;
  const size_t share = divide_up(longest, blocks);
  const size_t most = std::max<size_t>(1, slice_bytes(shape) / width);
  const size_t tiles = std::max<size_t>(1, divide_up(share, most));
  // Tiles are made equal, except where the two ends of a block do not know each other's longest.
  size_t slice = call.pairwise() ? most : divide_up(share, tiles);
  if (slice >= 16 * grain) slice = std::min(most, divide_up(slice, grain) * grain);
  return {tiles, slice, blocks * slice, shared ? slice : 0, share};
}

}  // namespace tutti
