// The collectives whose blocks are all of one size.
#include "lib/api/submission.hpp"

using namespace tutti;
using enum Collective;

namespace {

struct Arguments {
  const void* in;
  void* out;
  size_t count;
  tutti_dtype dtype;
  tutti_op op = TUTTI_SUM;
  int root = 0;
};

template <Collective Kind>
[[gnu::always_inline]] inline tutti_status start(tutti_comm* comm, const Arguments& given,
                                                 const tutti_options* options, tutti_work** work) {
  return guarded([&] {
    const Submission submission(comm, options, work);
    constexpr bool many_in = Kind == reduce_scatter || Kind == scatter || Kind == alltoall;
    constexpr bool many_out = Kind == allgather || Kind == gather || Kind == alltoall;
    const size_t each = element_size(given.dtype);
    const size_t all =
        bytes_in(given.count, many_in || many_out ? each * submission.size() : each, "count");
    const size_t block = given.count * each;
    const bool is_root = submission.check_rank(given.root, "root") == submission.rank();

    Call call = call_of(Kind, given.dtype, given.op, given.root);
    call.count = given.count;
    const bool reads = is_root || (Kind != broadcast && Kind != scatter);
    const bool writes = is_root || (Kind != reduce && Kind != gather);
    const size_t in_bytes = many_in ? all : block;
    const size_t out_bytes = many_out ? all : block;
    Operation operation =
        submission.operation_for(call, reads ? check_buffer(given.in, in_bytes, "in") : nullptr,
                                 writes ? check_buffer(given.out, out_bytes, "out") : nullptr);

    const auto in = reinterpret_cast<uintptr_t>(given.in);
    const auto out = reinterpret_cast<uintptr_t>(given.out);
    if (reads && writes && in < out + out_bytes && out < in + in_bytes) {
      const size_t own = submission.rank() * block;
      if (in + (many_in ? own : 0) != out + (many_out ? own : 0)) {
        refuse("in and out overlap, but not in the way that means in place");
      }
      operation.in_place = true;
    }
    submission.submit(operation);
  });
}

}  // namespace

tutti_status tutti_allreduce(tutti_comm* comm, const void* in, void* out, size_t count,
                             tutti_dtype dtype, tutti_op op, const tutti_options* options,
                             tutti_work** work) {
  return start<allreduce>(comm, {in, out, count, dtype, op}, options, work);
}

tutti_status tutti_reduce(tutti_comm* comm, const void* in, void* out, size_t count,
                          tutti_dtype dtype, tutti_op op, int root, const tutti_options* options,
                          tutti_work** work) {
  return start<reduce>(comm, {in, out, count, dtype, op, root}, options, work);
}

tutti_status tutti_broadcast(tutti_comm* comm, const void* in, void* out, size_t count,
                             tutti_dtype dtype, int root, const tutti_options* options,
                             tutti_work** work) {
  return start<broadcast>(comm, {in, out, count, dtype, TUTTI_SUM, root}, options, work);
}

tutti_status tutti_barrier(tutti_comm* comm, const tutti_options* options, tutti_work** work) {
  return start<barrier>(comm, {nullptr, nullptr, 0, TUTTI_UINT8}, options, work);
}

tutti_status tutti_reduce_scatter(tutti_comm* comm, const void* in, void* out, size_t count,
                                  tutti_dtype dtype, tutti_op op, const tutti_options* options,
                                  tutti_work** work) {
  return start<reduce_scatter>(comm, {in, out, count, dtype, op}, options, work);
}

tutti_status tutti_allgather(tutti_comm* comm, const void* in, void* out, size_t count,
                             tutti_dtype dtype, const tutti_options* options, tutti_work** work) {
  return start<allgather>(comm, {in, out, count, dtype}, options, work);
}

tutti_status tutti_alltoall(tutti_comm* comm, const void* in, void* out, size_t count,
                            tutti_dtype dtype, const tutti_options* options, tutti_work** work) {
  return start<alltoall>(comm, {in, out, count, dtype}, options, work);
}

tutti_status tutti_gather(tutti_comm* comm, const void* in, void* out, size_t count,
                          tutti_dtype dtype, int root, const tutti_options* options,
                          tutti_work** work) {
  return start<gather>(comm, {in, out, count, dtype, TUTTI_SUM, root}, options, work);
}

tutti_status tutti_scatter(tutti_comm* comm, const void* in, void* out, size_t count,
                           tutti_dtype dtype, int root, const tutti_options* options,
                           tutti_work** work) {
  return start<scatter>(comm, {in, out, count, dtype, TUTTI_SUM, root}, options, work);
}
