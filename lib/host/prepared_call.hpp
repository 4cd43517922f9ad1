// How one kind of call is carried out: its plan, its reduction, and where each step's blocks lie in
// each tile. All of it follows from the Call, so a repeated call works out nothing.
#pragma once

#include "algorithms/tiling.hpp"
#include "lib/host/bound_plan.hpp"
#include "lib/host/method.hpp"

namespace tutti {

// Some elements of a step that are contiguous wherever the step reads or writes them.
struct Segment {
  // By Place, in bytes from the start of the buffer. The uneven forms count from address 0.
  std::array<uintptr_t, 3> offsets;
  size_t count;
};

struct PreparedStep {
  BoundStep* step;
  Segment segment;
};

class PreparedCall {
 public:
  void prepare(const Call& for_call, BoundPlan& with, int among, bool wide_partials,
               size_t streams_from);

  [[nodiscard]] Tiling tiling_of(const Operation& operation) const;
  // The size of the call's larger buffer. For an uneven form it is an upper bound.
  [[nodiscard]] size_t bytes_of(const Operation& operation) const;
  // Whether the output is written with streaming stores, which bypass the caches. With
  // `is_flipped`, the call's size counts the other way.
  [[nodiscard]] bool streams(const Operation& operation, bool is_flipped) const;
  // Finds a step's segments in a tile, of which there is at least one, and returns their elements.
  size_t find_segments(const Operation& operation, const Tiling& tiles, const BoundStep& step,
                       size_t tile, std::vector<Segment>& segments) const;
  [[nodiscard]] size_t width(bool partial) const {
    return partial ? reduction.partial_size : element_size;
  }

  Call call;
  const Algorithm* wanted = nullptr;  // Method::algorithm.
  BoundPlan* bound_plan = nullptr;
  Reduction reduction{};
  size_t element_size = 0;
  int ranks = 0;  // How many take part.
  size_t min_streaming_bytes = 0;
  // Most small calls are one tile, with one segment in each step. The last two are for such a call.
  bool is_single_tile = false;
  std::vector<PreparedStep> steps;  // In the order in which they run.
  Tiling tiling;

 private:
  [[nodiscard]] Segment segment_of(const Operation& operation, const Tiling& tiles, int block,
                                   size_t tile, bool receives) const;
  bool list_steps();
};

}  // namespace tutti
