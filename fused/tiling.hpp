// How a product is cut. Each rank's rows are cut into as many strips as there are tiles, and a tile
// is one strip of every rank, stacked in rank order. So a tile is one product and one
// reduce-scatter, in which every link is busy in both directions.
#pragma once

#include <algorithm>

#include "fused/problem.hpp"

namespace tutti::fused {

struct Strip {
  size_t row;          // The index of the strip's first row in the whole product.
  size_t row_in_out;   // The same row's index in its owner's output.
  size_t row_in_tile;  // The same row's index in the tile.
  size_t rows;
};

// The tiling depends only on what the ranks must agree on, and so not on k.
class Tiling {
 public:
  // A product of `efficient_rows` rows runs at the backend's full speed, and one of a quarter as
  // many is still worth it for the overlap.
  Tiling(const Problem& problem, int ranks, bool shares_memory, size_t efficient_rows)
      : m_(problem.m), ranks_(ranks), direct_(shares_memory && problem.mode != TUTTI_FUSED_HOST) {
    const size_t bytes = m_ * problem.n * sizeof(float);
    const size_t for_cache = std::min(bytes / min_cached_bytes, m_ / efficient_rows);
    const size_t for_overlap =
        std::min({bytes / ranks / min_strip_bytes, 4 * m_ / efficient_rows, enough_tiles});
    // In the direct mode the caller's core does the sum as well, so more tiles would hide nothing.
    const bool overlaps = ranks > 1 && !direct_;
    tiles_ = problem.tiles != 0 || !overlaps ? problem.tiles : std::max(for_cache, for_overlap);
    tiles_ = std::clamp<size_t>(tiles_, 1, std::max<size_t>(edge(m_, ranks_, 1), 1));
  }

  [[nodiscard]] bool direct() const { return direct_; }
  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] size_t tiles() const { return tiles_; }
  // No tile has more rows than the first.
  [[nodiscard]] size_t rows(size_t tile) const { return strip(tile, ranks_).row_in_tile; }

  [[nodiscard]] Strip strip(size_t tile, size_t rank) const {
    const size_t longer_ranks = std::min(rank, m_ % ranks_);
    const size_t own = length(m_, ranks_, rank);
    const size_t begin = edge(own, tiles_, tile);
    return {edge(m_, ranks_, rank) + begin, begin,
            longer_ranks * length(m_ / ranks_ + 1, tiles_, tile) +
                (rank - longer_ranks) * length(m_ / ranks_, tiles_, tile),
            length(own, tiles_, tile)};
  }

 private:
  // Only the first tile's product and the last one's transfer overlap with nothing, so t tiles hide
  // all but 1/t of the shorter of the two.
  static constexpr size_t enough_tiles = 16;
  static constexpr size_t min_strip_bytes = 32 << 10;
  // A tile is summed while it is still in the cache, and bounds the scratch memory.
  static constexpr size_t min_cached_bytes = 512 << 10;

  // The balanced partition, as tutti_partition has it.
  static size_t edge(size_t count, size_t parts, size_t index) {
    return count / parts * index + std::min(index, count % parts);
  }
  static size_t length(size_t count, size_t parts, size_t index) {
    return count / parts + (index < count % parts ? 1 : 0);
  }

  size_t m_;
  int ranks_;
  bool direct_;
  size_t tiles_;
};

}  // namespace tutti::fused
