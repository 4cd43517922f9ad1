#include "lib/host/prepared_call.hpp"

#include <algorithm>

#include "lib/reduce/types.hpp"

namespace tutti {
namespace {

using enum Collective;

// A call that lends must wait at its end for the borrowers, which below this costs more than a
// copy.
constexpr size_t min_lending_bytes = 32 << 10;
// From here on a call pushes its own output out of the last cache.
constexpr size_t min_streaming_bytes = 32 << 20;
// Slices that are long enough are a multiple of this many elements, and so of a cache line.
constexpr size_t grain = 64;

size_t divide_up(size_t value, size_t by) { return value / by + (value % by != 0 ? 1 : 0); }

}  // namespace

void PreparedCall::prepare(const Call& for_call, BoundPlan& with, int among, bool wide_partials) {
  const auto dtype = static_cast<tutti_dtype>(for_call.dtype);
  call = for_call;
  bound_plan = &with;
  ranks = among;
  element_size = types[dtype].size;
  const bool has_partials = with.plan.shape.has_partials;
  reduction = reduces(call.collective)
                  ? find_reduction(dtype, tutti_op(call.op), has_partials && wide_partials)
                  : Reduction{};
  // Tiles and scratch are sized for partials, so a plan that has none gets the longest tiles.
  if (!has_partials) reduction.partial_size = element_size;
  list_cues();
}

void PreparedCall::list_cues() {
  cues.clear();
  is_single_tile = false;
  if (call.uneven) return;
  const Operation operation{call};
  const Tiling tiles = tiling_of(operation);
  if (tiles.tiles > 1) return;
  thread_local std::vector<Segment> segments;
  for (int stage = 0; stage < bound_plan->plan.stages; ++stage) {
    for (BoundStep& action : bound_plan->actions) {
      if (action.stage != stage) continue;
      cut(operation, tiles, action, 0, segments);
      if (segments.size() > 1) return;
      cues.push_back({&action, segments.front()});
    }
  }
  is_single_tile = true;
  brief_lending = tiles.lending;
}

Tiling PreparedCall::tiling_of(const Operation& operation) const {
  const Shape& shape = bound_plan->plan.shape;
  size_t longest = call.count;
  if (call.uneven) {
    longest = std::max(std::ranges::max(operation.ins, {}, &Block::count).count,
                       std::ranges::max(operation.outs, {}, &Block::count).count);
  }
  const bool shared = shares_one_buffer(call.collective);
  const size_t blocks = shared ? shape.blocks : 1;
  const size_t share = divide_up(longest, blocks);
  const size_t most = std::max<size_t>(1, slice_bytes(shape) / reduction.partial_size);
  const size_t tiles = std::max<size_t>(1, divide_up(share, most));
  // Tiles are made equal, except where the two ends of a block do not know each other's longest.
  size_t slice = call.pairwise() ? most : divide_up(share, tiles);
  if (slice >= 16 * grain) slice = std::min(most, divide_up(slice, grain) * grain);

  const size_t bytes = longest * element_size * (shared ? 1 : ranks);
  const bool fits_last_cache = bytes < min_streaming_bytes;
  // An allreduce in place would have to take back each line that it had lent, in order to write it.
  const bool rewrites = operation.in_place && call.collective == allreduce && fits_last_cache;
  // The root of a broadcast has nothing else to do, and by copying takes half of a reader's work.
  const bool as_cached = bytes <= cached_bytes || rewrites || call.collective == broadcast;
  const Lending lending = share * element_size < min_lending_bytes ? Lending::copy
                          : as_cached                              ? Lending::lend_cached
                                                                   : Lending::lend;
  // A line that has just been read as input is in the cache anyway.
  const bool overwrites =
      operation.in_place && (reduces(call.collective) || call.collective == alltoall);
  return {
      tiles, slice, blocks * slice, shared ? slice : 0, lending, !fits_last_cache && !overwrites};
}

size_t PreparedCall::scratch_bytes(const Tiling& tiles) const {
  const Plan& plan = bound_plan->plan;
  return tiles.slice * reduction.partial_size * plan.scratch_slots * plan.scratch_tiles;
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
  const size_t copy = plan.scratch_tiles == 1 ? 0 : tile % plan.scratch_tiles;
  const size_t slot = copy * plan.scratch_slots + std::max(0, plan.scratch_slot[block]);
  return {{in, out, slot * tiles.slice * reduction.partial_size},
          std::min(tiles.slice, end - begin)};
}

// Blocks that lie side by side become one piece, which can be sent from where it is.
size_t PreparedCall::cut(const Operation& operation, const Tiling& tiles, const BoundStep& action,
                         size_t tile, std::vector<Segment>& segments) const {
  size_t count = 0;
  segments.assign(1, {});
  for (const int block : action.blocks) {
    const Segment segment = segment_of(operation, tiles, block, tile, action.from == Place::peer);
    if (segment.count == 0) continue;
    Segment& last = segments.back();
    const auto follows = [&](Place place, bool partial) {
      return place == Place::peer || segment.offsets[size_t(place)] ==
                                         last.offsets[size_t(place)] + last.count * width(partial);
    };
    if (count == 0) {
      last = segment;
    } else if (follows(action.from, action.terms[action.own_term].partial) &&
               follows(action.to, action.partial)) {
      last.count += segment.count;
    } else {
      segments.push_back(segment);
    }
    count += segment.count;
  }
  return count;
}

}  // namespace tutti
