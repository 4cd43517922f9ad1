#include "lib/gpu/programs.hpp"

#include "lib/gpu/lowering.hpp"
#include "lib/reduce/types.hpp"

namespace tutti::device {
namespace {

using enum Collective;

size_t divide_up(size_t value, size_t by) { return (value + by - 1) / by; }

// A call is spread over all channels as soon as each gets a message of full packets. Both ends of a
// pairwise block must cut it alike without knowing each other's longest.
Tiling tiles_for(const Operation& operation, const Shape& shape, const cuda::Geometry& geometry,
                 size_t partial_size) {
  const Call& call = operation.call;
  const size_t scratch = size_t{cuda::queue_slots} * geometry.slot_bytes;
  const size_t room = std::min<size_t>(geometry.max_payload_bytes / shape.message_blocks,
                                       scratch / std::max(1, shape.scratch_blocks));
  size_t most = room / cuda::pack_bytes * cuda::pack_bytes / partial_size;
  invariant(most > 0, "a slot and the scratch hold an element of each of their blocks");
  // Slices keep the alignment of their buffer.
  const size_t per_pack = cuda::pack_bytes / types[call.dtype].size;
  const size_t grain = most >= per_pack ? per_pack : 1;
  most = most / grain * grain;

  const bool is_shared = shares_one_buffer(call.collective);
  const size_t blocks = is_shared ? shape.blocks : 1;
  const size_t share = divide_up(longest_block(operation), blocks);
  const size_t least =
      std::max<size_t>(1, geometry.max_packed_bytes / shape.message_blocks / partial_size);
  const size_t turns = std::max<size_t>(1, divide_up(share, most * geometry.channels));
  const size_t even = std::max(divide_up(share, turns * geometry.channels), std::min(share, least));
  const size_t slice = call.pairwise() ? most : std::clamp(round_up(even, grain), grain, most);
  return {std::max<size_t>(1, divide_up(share, slice)), slice, blocks * slice,
          is_shared ? slice : 0, share};
}

}  // namespace

Query query_on_gpus(Query query, bool spans_hosts) {
  query.reproducible |= !spans_hosts && query.forced == "auto";
  return query;
}

Query query_on_gpus(const Call& call, const Topology& topology, const Settings& settings) {
  const bool is_wide =
      settings.wide_partials() || (!topology.spans_hosts && settings.algorithm == "auto");
  Query query = query_on_gpus(query_for(call, topology.ranks.size(), settings, is_wide),
                              topology.spans_hosts);
  query.max_terms = cuda::max_terms;
  query.max_message_bytes = topology.geometry.max_payload_bytes;
  return query;
}

cuda::Arguments arguments_of(const Operation& operation, int rank, int size,
                             std::vector<cuda::UnevenBlock>& blocks) {
  const Call& call = operation.call;
  const Collective kind = call.collective;
  cuda::Arguments arguments{
      .hash = call.hash(),
      .timeout = operation.timeout,

      .in = address_of(operation.in),
      .out = address_of(operation.out),
      .count = call.count,
      .mask = address_of(operation.mask),
      .ranks = uint32_t(size),
      .element_size = uint32_t(types[call.dtype].size),
      .dtype = tutti_dtype(call.dtype),
      .op = tutti_op(call.op),

      .many_in = kind == reduce_scatter || kind == scatter || kind == alltoall,
      .many_out = kind == allgather || kind == gather || kind == alltoall,
      .is_uneven = call.uneven,
      .is_pairwise = call.pairwise()};
  if (const std::optional<Factor>& factor = operation.factor) {
    using enum cuda::FactorForm;
    const bool is_real = factor->form == Factor::Form::real;
    arguments.factor = is_real ? std::bit_cast<uint64_t>(factor->real) : factor->bits;
    arguments.factor_form = is_real                                 ? real
                            : factor->form == Factor::Form::element ? element
                                                                    : address;
  }
  static_assert(sizeof arguments.call == sizeof call);
  std::memcpy(arguments.call, &call, sizeof call);
  // What a rank only passes to itself may be its one copy of the data.
  const bool is_root = (kind == broadcast || kind == scatter) && call.root == rank;
  if (arguments.many_out || is_root)
    arguments.spared_block = arguments.many_out || call.uneven ? rank : 0;

  blocks.clear();
  for (size_t block = 0; block < operation.ins.size(); ++block) {
    const Block &in = operation.ins[block], &out = operation.outs[block];
    blocks.push_back({address_of(in.data), address_of(out.data), in.count, out.count});
  }
  return arguments;
}

Programs::Programs(Topology agreed, const Settings& settings)
    : topology(std::move(agreed)), settings_(settings), planner_(topology.cluster) {}

Programs::Choice Programs::choose(const Call& call) {
  const std::lock_guard lock(mutex_);
  Choice& choice = choices_[call.hash() % choices_.size()];
  if (choice.lowered != nullptr && choice.call == call) return choice;

  const Query query = query_on_gpus(call, topology, settings_);
  const Algorithm& algorithm = planner_.choose(query);
  auto found = lowered_.find({&algorithm, call.root});
  if (found == lowered_.end()) {
    const Plan plan = plan_among(planner_, algorithm, call, topology.ranks, topology.own_rank,
                                 int(topology.links.size()));
    Lowered lowered{plan.shape, plan.lends_input_in_place, lower(plan, topology.links)};
    found = lowered_.try_emplace({&algorithm, call.root}, std::move(lowered)).first;
  }
  const size_t ratio = found->second.shape.has_partials ? query.partial_ratio : 1;
  return choice = {call, &found->second, uint32_t(types[call.dtype].size * ratio)};
}

PreparedProgram Programs::prepare(const Operation& operation) {
  const Choice choice = choose(operation.call);
  const Lowered& lowered = *choice.lowered;
  const cuda::Geometry& geometry = topology.geometry;
  const Tiling tiling = tiles_for(operation, lowered.shape, geometry, choice.partial_size);
  // A loan outlives its step, and so could not be taken back when an epoch ends.
  const bool lends = topology.has_lending_links && !settings_.survive &&
                     tiling.slice * types[operation.call.dtype].size >= cuda::min_lent_bytes;
  const cuda::Program& sizes = *cuda::view_of(lowered.words.data()).sizes;
  return {{.geometry = geometry,
           .tiles = tiling.tiles,
           .slice = tiling.slice,
           .tile_stride = tiling.tile_stride,
           .block_stride = tiling.block_stride,
           .scratch = topology.scratch,
           .ports = topology.ports,
           .max_ports = topology.max_ports,
           .partial_size = choice.partial_size,
           .divisor = operation.call.op == TUTTI_AVG ? int32_t(topology.ranks.size()) : 1,
           .lends_output = lends,
           .lends_input =
               lends && !operation.factor && (!operation.in_place || lowered.lends_input_in_place),
           .drains = lends || topology.has_proxied_links},
          std::as_bytes(std::span(lowered.words)),
          uint32_t(std::min<size_t>(tiling.tiles, geometry.channels)),
          sizes.groups * divide_up(tiling.tiles, geometry.channels)};
}

}  // namespace tutti::device
