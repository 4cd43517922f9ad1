#include "lib/host/prepared_call.hpp"

#include "lib/reduce/types.hpp"

namespace tutti {
namespace {

using enum Collective;

}  // namespace

void PreparedCall::prepare(const Call& for_call, BoundPlan& with, int among, bool wide_partials,
                           size_t streams_from) {
  const auto dtype = static_cast<tutti_dtype>(for_call.dtype);
  call = for_call;
  bound_plan = &with;
  ranks = among;
  min_streaming_bytes = streams_from;
  element_size = types[dtype].size;
  const bool has_partials = with.plan.shape.has_partials;
  reduction = reduces(call.collective)
                  ? find_reduction(dtype, tutti_op(call.op), has_partials && wide_partials)
                  : Reduction{};
  // Tiles and scratch are sized for partials, so a plan that has none gets the longest tiles.
  if (!has_partials) reduction.partial_size = element_size;
  is_single_tile = !call.uneven && list_steps();
}

bool PreparedCall::list_steps() {
  const Operation operation{call};
  steps.clear();
  tiling = tiling_of(operation);
  if (tiling.tiles > 1) return false;
  thread_local std::vector<Segment> segments;
  for (int stage = 0; stage < bound_plan->plan.stages; ++stage) {
    for (BoundStep& step : bound_plan->steps) {
      if (step.stage != stage) continue;
      find_segments(operation, tiling, step, 0, segments);
      if (segments.size() > 1) return false;
      steps.push_back({&step, segments.front()});
    }
  }
  return true;
}

Tiling PreparedCall::tiling_of(const Operation& operation) const {
  return cut_into_tiles(call, bound_plan->plan.shape, longest_block(operation),
                        reduction.partial_size);
}

size_t PreparedCall::bytes_of(const Operation& operation) const {
  return longest_block(operation) * element_size * (shares_one_buffer(call.collective) ? 1 : ranks);
}

bool PreparedCall::streams(const Operation& operation, bool is_flipped) const {
  // A line that has just been read as input is in the cache anyway.

  return (bytes_of(operation) >= min_streaming_bytes) != is_flipped && !overwrites_input(operation);
}

Segment PreparedCall::segment_of(const Operation& operation, const Tiling& tiles, int block,
                                 size_t tile, bool receives) const {
  const size_t begin = tile * tiles.tile_stride + block * tiles.block_stride;
  const size_t end =
      call.uneven ? (receives ? operation.outs : operation.ins)[block].count : call.count;
  if (begin >= end) return {};

  uintptr_t in = begin * element_size;
  uintptr_t out = in;
  if (call.uneven) {
    in += reinterpret_cast<uintptr_t>(operation.ins[block].data);
    out += reinterpret_cast<uintptr_t>(operation.outs[block].data);
  } else if (!shares_one_buffer(call.collective)) {
    const size_t before = block * call.count * element_size;
    if (call.collective != allgather && call.collective != gather) in += before;
    if (call.collective != reduce_scatter && call.collective != scatter) out += before;
  }
  const Plan& plan = bound_plan->plan;
  const size_t copy = plan.scratch_slots == 0 ? 0 : tile % plan.scratch_copies();
  const size_t slot = copy * plan.scratch_slots + std::max(0, plan.scratch_slot[block]);
  return {{in, out, slot * tiles.slice * reduction.partial_size},
          std::min(tiles.slice, end - begin)};
}

// Blocks that lie side by side become one segment, which can be sent from where it is.
size_t PreparedCall::find_segments(const Operation& operation, const Tiling& tiles,
                                   const BoundStep& step, size_t tile,
                                   std::vector<Segment>& segments) const {
  size_t count = 0;
  segments.assign(1, {});
  for (const int block : step.blocks) {
    const Segment segment = segment_of(operation, tiles, block, tile, step.from == Place::peer);
    if (segment.count == 0) continue;
    Segment& last = segments.back();
    const auto follows = [&](Place place, bool partial) {
      return place == Place::peer || segment.offsets[size_t(place)] ==
                                         last.offsets[size_t(place)] + last.count * width(partial);
    };
    if (count == 0) {
      last = segment;
    } else if (follows(step.from, step.terms[step.own_term].partial) &&
               follows(step.to, step.partial)) {
      last.count += segment.count;
    } else {
      segments.push_back(segment);
    }
    count += segment.count;
  }
  return count;
}

}  // namespace tutti
