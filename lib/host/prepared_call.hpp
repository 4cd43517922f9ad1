// How one kind of call is carried out: its routine, its reduction, and where each step's blocks lie
// in each tile. All of it follows from the call's signature, so a repeated call works out nothing.
#pragma once

#include <array>

#include "lib/engine/operation.hpp"
#include "lib/host/bound_plan.hpp"

namespace tutti {

// Some elements of a step that lie side by side wherever it reads or writes them.
struct Segment {
  // By Place, in bytes from the start of the buffer. The uneven forms have none, so from address 0.
  std::array<uintptr_t, 3> offsets;
  size_t count;
};

// Where a block's slice of a tile begins, and how long it is at most, in elements.
struct Tiling {
  size_t tiles = 1;
  size_t slice = 0;
  size_t tile_stride = 0;
  size_t block_stride = 0;  // Not 0 if the blocks share one buffer, cut up anew in each tile.
  Lending lending = Lending::copy;  // What the links may do with the caller's buffers.
  bool streams = false;             // The output is too large to stay in any cache.
};

struct PreparedStep {
  BoundStep* action;
  Segment segment;
};

class PreparedCall {
 public:
  void prepare(const Call& for_call, BoundPlan& with, int among, bool wide_partials);

  [[nodiscard]] Tiling tiling_of(const Operation& operation) const;
  // Finds a step's pieces in a tile, and returns their elements. There is always at least one
  // piece.
  size_t cut(const Operation& operation, const Tiling& tiles, const BoundStep& action, size_t tile,
             std::vector<Segment>& segments) const;
  [[nodiscard]] size_t width(bool partial) const {
    return partial ? reduction.partial_size : element_size;
  }
  [[nodiscard]] size_t scratch_bytes(const Tiling& tiles) const;

  Call call;
  BoundPlan* bound_plan = nullptr;
  Reduction reduction{};
  size_t element_size = 0;
  int ranks = 0;  // That take part.
  // Most small calls are one tile, with one piece in each step. Those are then listed here in
  // order.
  bool is_single_tile = false;
  Lending brief_lending = Lending::copy;
  std::vector<PreparedStep> cues;

 private:
  [[nodiscard]] Segment segment_of(const Operation& operation, const Tiling& tiles, int block,
                                   size_t tile, bool receives) const;
  void list_cues();
};

}  // namespace tutti
