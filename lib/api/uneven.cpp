// The collectives that take a pointer and a count for each rank.
#include <algorithm>

#include "lib/api/submission.hpp"

using namespace tutti;
using enum Collective;

namespace {

// One side of a call: a list with a block for each rank, or only this rank's block.
struct Side {
  const char* name;
  const char* count_name;
  bool listed;
  const void* const* data;
  const size_t* counts;
};

Side list(const char* name, const char* count_name, const void* const* data, const size_t* counts) {
  return {name, count_name, true, data, counts};
}

Side own(const char* name, const char* count_name, const void* const& data, const size_t& count) {
  return {name, count_name, false, &data, &count};
}

void read_side(const Side& side, int rank, size_t each, std::span<Block> blocks) {
  required(side.data, side.name);
  required(side.counts, side.count_name);
  size_t total = 0;
  const std::span given = side.listed ? blocks : blocks.subspan(rank, 1);
  for (size_t index = 0; index < given.size(); ++index) {
    const size_t bytes = bytes_in(side.counts[index], each, side.count_name);
    total = bytes_in(total + bytes, 1, side.count_name);
    given[index] = {check_buffer(side.data[index], bytes, side.name), side.counts[index]};
  }
}

// Returns whether any block is in place. Inputs may overlap each other.
bool check_overlaps(const Operation& operation, size_t each, const Side& in, const Side& out) {
  using Extent = std::pair<uintptr_t, uintptr_t>;
  const auto extent_of = [&](const Block& block) {
    const auto begin = reinterpret_cast<uintptr_t>(block.data);
    return Extent(begin, begin + block.count * each);
  };
  thread_local std::vector<Extent> written;
  written.clear();
  for (const Block& block : operation.outs) {
    if (block.count > 0) written.push_back(extent_of(block));
  }
  std::ranges::sort(written);
  const auto overlap = [](const Extent& one, const Extent& next) {
    return one.second > next.first;
  };
  if (std::ranges::adjacent_find(written, overlap) != written.end()) {
    refuse("two blocks of {} overlap", out.name);
  }

  bool in_place = false;
  for (size_t rank = 0; rank < operation.ins.size(); ++rank) {
    const Extent read = extent_of(operation.ins[rank]);
    const auto next = std::ranges::upper_bound(written, read.first, {}, &Extent::second);
    if (read.first == read.second || next == written.end() || next->first >= read.second) continue;
    if (read != extent_of(operation.outs[rank])) {
      refuse("{} and {} overlap, but not in the way that means in place", in.name, out.name);
    }
    in_place = true;
  }
  return in_place;
}

tutti_status start(tutti_comm* comm, Collective kind, const Side& in, const Side& out,
                   tutti_dtype dtype, tutti_op op, int root, const tutti_options* options,
                   tutti_work** work) {
  return guarded([&] {
    const Submission submission(comm, options, work);
    const size_t each = element_size(dtype);
    const int rank = submission.rank();
    const bool is_root = submission.check_rank(root, "root") == rank;
    const bool reads = is_root || kind != scatter;
    const bool writes = is_root || kind != gather;

    // The storage is kept between calls, but not shared: a callback may post while this call waits.
    thread_local std::vector<Block> spare;
    std::vector<Block> blocks = std::exchange(spare, {});
    blocks.assign(2 * size_t(submission.size()), {});
    const std::span ins = std::span(blocks).first(submission.size());
    const std::span outs = std::span(blocks).last(submission.size());
    if (reads) read_side(in, rank, each, ins);
    if (writes) read_side(out, rank, each, outs);
    if (reads && writes && ins[rank].count != outs[rank].count) {
      refuse("for this rank's own block, {} gives {} elements, but {} gives {}", in.count_name,
             ins[rank].count, out.count_name, outs[rank].count);
    }

    Operation operation = submission.operation_for(call_of(kind, dtype, op, root));
    operation.ins = ins;
    operation.outs = outs;
    Call& call = operation.call;
    call.uneven = true;
    operation.in_place = check_overlaps(operation, each, in, out);
    for (size_t block = 0; block < ins.size() && kind != alltoall; ++block) {
      const size_t count = std::max(ins[block].count, outs[block].count);
      ins[block].count = outs[block].count = count;
      if (call.pairwise()) continue;
      call.count += count;
      call.detail = mix(call.detail, count);
    }
    submission.submit(operation);
    spare = std::move(blocks);
  });
}

}  // namespace

tutti_status tutti_reduce_scatterv(tutti_comm* comm, const void* const* ins,
                                   const size_t* in_counts, void* out, size_t out_count,
                                   tutti_dtype dtype, tutti_op op, const tutti_options* options,
                                   tutti_work** work) {
  return start(comm, reduce_scatter, list("ins", "in_counts", ins, in_counts),
               own("out", "out_count", out, out_count), dtype, op, 0, options, work);
}

tutti_status tutti_allgatherv(tutti_comm* comm, const void* in, size_t in_count, void* const* outs,
                              const size_t* out_counts, tutti_dtype dtype,
                              const tutti_options* options, tutti_work** work) {
  return start(comm, allgather, own("in", "in_count", in, in_count),
               list("outs", "out_counts", outs, out_counts), dtype, TUTTI_SUM, 0, options, work);
}

tutti_status tutti_alltoallv(tutti_comm* comm, const void* const* ins, const size_t* in_counts,
                             void* const* outs, const size_t* out_counts, tutti_dtype dtype,
                             const tutti_options* options, tutti_work** work) {
  return start(comm, alltoall, list("ins", "in_counts", ins, in_counts),
               list("outs", "out_counts", outs, out_counts), dtype, TUTTI_SUM, 0, options, work);
}

tutti_status tutti_gatherv(tutti_comm* comm, const void* in, size_t in_count, void* const* outs,
                           const size_t* out_counts, tutti_dtype dtype, int root,
                           const tutti_options* options, tutti_work** work) {
  return start(comm, gather, own("in", "in_count", in, in_count),
               list("outs", "out_counts", outs, out_counts), dtype, TUTTI_SUM, root, options, work);
}

tutti_status tutti_scatterv(tutti_comm* comm, const void* const* ins, const size_t* in_counts,
                            void* out, size_t out_count, tutti_dtype dtype, int root,
                            const tutti_options* options, tutti_work** work) {
  return start(comm, scatter, list("ins", "in_counts", ins, in_counts),
               own("out", "out_count", out, out_count), dtype, TUTTI_SUM, root, options, work);
}
