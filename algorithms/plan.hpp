// A plan is one rank's list of steps in a collective. Steps name blocks, never pointers or bytes,
// so one plan serves every size and type.
//
// The executor cuts a call into tiles, a tile being one slice of every block, and runs
//
//     for each iteration i, for each step in order: do the step on tile (i - step.stage), if any
//
// strictly in that order: a step waits until all its sources have arrived and all its destinations
// have room. Messages carry no tags, so both ends of a link must list them in the same order, for
// any number of tiles.
//
// Over long links, a *group* of Shape::depth tiles takes the place of a tile: a step runs on all of
// them before the next step begins. That is the same plan with larger messages, so it needs `depth`
// times the room, and has `depth` times as much on its way.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace tutti {

// What a block is depends on the collective. Allreduce, reduce, broadcast and barrier cut their one
// buffer into as many blocks as the plan likes. In the others, block b belongs to rank b, and a
// buffer that holds one block (allgather's input, scatter's output) holds this rank's. Alltoall
// sends input block b to rank b, and receives output block b from it.
enum class Collective : uint8_t {
  barrier,
  allreduce,
  reduce,
  broadcast,
  reduce_scatter,
  allgather,
  alltoall,
  gather,
  scatter,
};

// A barrier is an allreduce of nothing.
constexpr bool reduces(Collective collective) {
  return collective == Collective::barrier || collective == Collective::allreduce ||
         collective == Collective::reduce || collective == Collective::reduce_scatter;
}

// Whether the blocks are parts of one buffer, rather than each a rank's.
constexpr bool shares_one_buffer(Collective collective) {
  return collective <= Collective::broadcast;
}

// The input is never written. Each output block is written once, with its final value.
enum class Place : uint8_t { input, output, scratch, peer };

struct Operand {
  Place place = Place::input;
  // A sum over several ranks but not all. It may be kept in a wider type than the caller's.
  bool partial = false;
  int peer = -1;
};

// A run of entries in one of a plan's pools.
struct Run {
  uint32_t first = 0;
  uint32_t count = 0;
};

// Takes some blocks from each source, reduces the sources if there are several, and delivers the
// result to each destination. All the blocks travel in one message, in the order of the list.
//
// A step has at least one source and one destination. At most one source is local. So is at most
// one destination, and it comes first. The destinations are all partial or all not; a reduction
// into destinations that are not partial finishes its blocks. Several sources are combined in the
// order S(0, n) that docs/reference/numbers.md defines. A peer appears at most once on each side.
struct Step {
  Run blocks;
  Run sources;
  Run destinations;
  int stage = 0;
};

// Bounds on a plan that are the same on every rank, since the size of a tile follows from them.
struct Shape {
  int blocks = 1;
  // The most blocks in one message.
  int message_blocks = 1;
  // The plan cannot deadlock if a rank may have this many blocks sent and not yet released, and
  // `link_depth` messages on each link. Room comes back in the order of sending, across all peers,
  // and a step with several peers as destinations takes its room once.
  int window_blocks = 1;
  // No rank's scratch_slots * scratch_tiles is greater.
  int scratch_blocks = 0;
  // Between hosts, or through sockets, each message costs enough to make it as long as may be.
  bool in_shared_memory = false;
  // If not, no rank's plan has a partial operand, and tiles need no room for a wider type.
  bool has_partials = false;
  int depth = 1;  // Tiles in a group. The bounds above are for each of them.

  bool operator==(const Shape&) const = default;
};

// Roughly the largest buffer that a core's own caches hold from one call to the next.
inline constexpr size_t cached_bytes = 1 << 20;

// The most of each block that goes in one tile. It bounds a message, the window and the scratch.
inline size_t slice_bytes(const Shape& shape) {
  // A tile of few blocks can still be in the L2 cache when its next stage comes.
  const int message = shape.in_shared_memory && shape.blocks <= 2 ? 128 << 10 : 256 << 10;
  return std::max(16, std::min({message / shape.message_blocks, (1 << 20) / shape.window_blocks,
                                (4 << 20) / std::max(1, shape.scratch_blocks)}));
}

struct Plan {
  Shape shape;
  std::vector<Step> steps;
  std::vector<int> block_pool;
  std::vector<Operand> operand_pool;
  int stages = 1;  // One more than this rank's greatest stage.

  // Scratch is named by block, and only the blocks that use it get a slot, in ascending order.
  // The others have -1.
  std::vector<int> scratch_slot;
  int scratch_slots = 0;
  // How many groups use the slots at once. Tile t uses copy (t % scratch_copies()) of them.
  int scratch_tiles = 1;

  // What a step sends from the input or the output may be lent: the peer then reads it as late as
  // its own receiving step. In place that is unsafe for the input, unless this is set: every block
  // is then overwritten only by a value that the borrower's read has gone into.
  bool lends_input_in_place = false;

  [[nodiscard]] size_t scratch_copies() const { return size_t(scratch_tiles) * shape.depth; }
  [[nodiscard]] std::span<const int> blocks(const Step& step) const {
    return {block_pool.data() + step.blocks.first, step.blocks.count};
  }
  [[nodiscard]] std::span<const Operand> sources(const Step& step) const {
    return {operand_pool.data() + step.sources.first, step.sources.count};
  }
  [[nodiscard]] std::span<const Operand> destinations(const Step& step) const {
    return {operand_pool.data() + step.destinations.first, step.destinations.count};
  }
};

}  // namespace tutti
