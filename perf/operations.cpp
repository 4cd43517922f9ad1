// The table of operations. The bus factors are those of nccl-tests.
#include "perf/operations.hpp"

#include <array>
#include <bit>
#include <stdexcept>
#include <string>

namespace tutti::perf {
namespace {

double whole(int /*ranks*/) { return 1; }
double all_but_own(int ranks) { return double(ranks - 1) / ranks; }
double all_but_own_twice(int ranks) { return 2 * all_but_own(ranks); }

Layout copy_of(const CallShape& s, int source) { return {s.count, {{0, s.count, source, 0}}}; }

Layout own_block(const CallShape& s) {
  const size_t own = s.rank * s.count;
  return {s.ranks * s.count, {{0, s.count, s.root, own}}, 0, own};
}

Layout block_of_each(const CallShape& s) {
  Layout layout{.in_count = s.count, .in_offset = s.rank * s.count};
  for (int peer = 0; peer < s.ranks; ++peer) {
    layout.output.push_back({peer * s.count, s.count, peer, 0});
  }
  return layout;
}

Layout on_root_only(const CallShape& s, Layout layout) {
  if (s.rank != s.root) layout.output.clear();
  return layout;
}

Layout exchange(const CallShape& s) {
  Layout layout{s.ranks * s.count};
  for (int peer = 0; peer < s.ranks; ++peer) {
    layout.output.push_back({peer * s.count, s.count, peer, s.rank * s.count});
  }
  return layout;
}

// Blocks alternate between 0.5 and 1.5 times `count`. Each rank has the same
// total, and each pair swaps equal amounts, as a call in place needs.
Layout uneven_exchange(const CallShape& s) {
  const auto count = [&](int a, int b) {
    const int phase = (a + b) % s.ranks;
    if (phase % 2 == 1) return s.count + s.count / 2;
    return phase + 1 < s.ranks ? s.count - s.count / 2 : s.count;
  };
  Layout layout;
  for (int peer = 0; peer < s.ranks; ++peer) {
    size_t source_offset = 0;
    for (int earlier = 0; earlier < s.rank; ++earlier) source_offset += count(peer, earlier);
    layout.output.push_back({layout.in_count, count(s.rank, peer), peer, source_offset});
    layout.in_count += count(s.rank, peer);
  }
  return layout;
}

int left_of(const CallShape& s) { return (s.rank + s.ranks - 1) % s.ranks; }

using Options = const tutti_options*;
using Work = tutti_work**;

tutti_status send_right_receive_left(const Call& c, Options options, Work work) {
  const int right = (c.shape.rank + 1) % c.shape.ranks;
  const tutti_status sent =
      tutti_send(c.comm, c.in, c.shape.count, c.dtype, right, 0, options, work);
  if (sent != TUTTI_OK) return sent;
  return tutti_recv(c.comm, c.out, c.shape.count, c.dtype, left_of(c.shape), 0, options, work);
}

// An allgather of sends and receives. In each round a rank swaps all that it has with the rank that
// differs from it in one bit.
tutti_status swap_along_hypercube(const Call& c, Options options, Work work) {
  const int rank = c.shape.rank, ranks = c.shape.ranks;
  const size_t count = c.shape.count;
  if (!std::has_single_bit(unsigned(ranks))) {
    throw std::runtime_error("a hypercube needs 2, 4, 8, ... ranks, not " + std::to_string(ranks));
  }
  tutti_status status = TUTTI_OK;
  const auto swap = [&](int peer, const void* in, void* out, size_t elements) {
    if (status == TUTTI_OK)
      status = tutti_send(c.comm, in, elements, c.dtype, peer, 0, options, work);
    if (status == TUTTI_OK)
      status = tutti_recv(c.comm, out, elements, c.dtype, peer, 0, options, work);
  };
  if (c.in != c.outs[rank]) swap(rank, c.in, c.outs[rank], count);
  for (int bit = 1; bit < ranks; bit *= 2) {
    if (bit > 1 && status == TUTTI_OK) status = tutti_batch_post(options->batch, nullptr);
    const int first = rank / bit * bit;
    swap(rank ^ bit, bit == 1 ? c.in : c.outs[first], c.outs[first ^ bit], bit * count);
  }
  return status;
}

constexpr auto operations = std::to_array<Operation>({
    {.name = "allreduce",
     .reduces = true,
     .bus_factor = all_but_own_twice,
     .layout = [](const CallShape& s) { return copy_of(s, 0); },
     .call =
         [](const Call& c, Options o, Work w) {
           return tutti_allreduce(c.comm, c.in, c.out, c.shape.count, c.dtype, c.op, o, w);
         }},
    {.name = "reduce",
     .reduces = true,
     .rooted = true,
     .bus_factor = whole,
     .layout = [](const CallShape& s) { return on_root_only(s, copy_of(s, 0)); },
     .call =
         [](const Call& c, Options o, Work w) {
           return tutti_reduce(c.comm, c.in, c.out, c.shape.count, c.dtype, c.op, c.shape.root, o,
                               w);
         }},
    {.name = "reduce_scatter",
     .reduces = true,
     .blocked = true,
     .bus_factor = all_but_own,
     .layout = own_block,
     .call =
         [](const Call& c, Options o, Work w) {
           return tutti_reduce_scatter(c.comm, c.in, c.out, c.shape.count, c.dtype, c.op, o, w);
         }},
    {.name = "broadcast",
     .rooted = true,
     .bus_factor = whole,
     .layout = [](const CallShape& s) { return copy_of(s, s.root); },
     .call =
         [](const Call& c, Options o, Work w) {
           return tutti_broadcast(c.comm, c.in, c.out, c.shape.count, c.dtype, c.shape.root, o, w);
         }},
    {.name = "allgather",
     .blocked = true,
     .bus_factor = all_but_own,
     .layout = block_of_each,
     .call =
         [](const Call& c, Options o, Work w) {
           return tutti_allgather(c.comm, c.in, c.out, c.shape.count, c.dtype, o, w);
         }},
    {.name = "gather",
     .rooted = true,
     .blocked = true,
     .bus_factor = all_but_own,
     .layout = [](const CallShape& s) { return on_root_only(s, block_of_each(s)); },
     .call =
         [](const Call& c, Options o, Work w) {
           return tutti_gather(c.comm, c.in, c.out, c.shape.count, c.dtype, c.shape.root, o, w);
         }},
    {.name = "scatter",
     .rooted = true,
     .blocked = true,
     .bus_factor = all_but_own,
     .layout = own_block,
     .call =
         [](const Call& c, Options o, Work w) {
           return tutti_scatter(c.comm, c.in, c.out, c.shape.count, c.dtype, c.shape.root, o, w);
         }},
    {.name = "alltoall",
     .blocked = true,
     .bus_factor = all_but_own,
     .layout = exchange,
     .call =
         [](const Call& c, Options o, Work w) {
           return tutti_alltoall(c.comm, c.in, c.out, c.shape.count, c.dtype, o, w);
         }},
    {.name = "alltoallv",
     .blocked = true,
     .bus_factor = all_but_own,
     .layout = uneven_exchange,
     .call =
         [](const Call& c, Options o, Work w) {
           return tutti_alltoallv(c.comm, c.ins.data(), c.counts.data(), c.outs.data(),
                                  c.counts.data(), c.dtype, o, w);
         }},
    {.name = "sendrecv",
     .has_in_place = false,
     .needs_batch = true,
     .bus_factor = whole,
     .layout = [](const CallShape& s) { return copy_of(s, left_of(s)); },
     .call = send_right_receive_left},
    {.name = "hypercube",
     .blocked = true,
     .needs_batch = true,
     .has_rounds = true,
     .algbw_is_busbw = true,
     .bus_factor = all_but_own,
     .layout = block_of_each,
     .call = swap_along_hypercube},
    {.name = "barrier",
     .has_data = false,
     .has_in_place = false,
     .bus_factor = whole,
     .layout = [](const CallShape&) { return Layout{}; },
     .call = [](const Call& c, Options o, Work w) { return tutti_barrier(c.comm, o, w); }},
});

}  // namespace

const Operation& find_operation(std::string_view name) {
  for (const Operation& operation : operations) {
    if (operation.name == name) return operation;
  }
  throw std::invalid_argument("no operation is called " + std::string(name));
}

}  // namespace tutti::perf
