// The ABI of MPItrampoline, as far as JAX's compiler XLA uses it. A function MPI_X is exported as
// MPIABI_X, and so is a variable that holds the value of the constant MPI_X.
#include <algorithm>
#include <cstdio>

#include "compat/mpi/calls.hpp"

namespace tutti::mpi {
namespace {

template <tutti_dtype dtype>
constexpr Datatype datatype{dtype};
template <tutti_op op>
constexpr Op operation{op};

std::atomic<bool> is_bound = false;
std::atomic<const Comm*> next_split = nullptr;

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// NOLINTBEGIN(readability-redundant-declaration): a constant is exported only with `extern`.
extern const int mpiabi_version_major = 2, mpiabi_version_minor = 10, mpiabi_version_patch = 0;
extern const int mpiwrapper_version_major = 0, mpiwrapper_version_minor = 0,
                 mpiwrapper_version_patch = 0;

// Every other constant is 0 or null.
extern const int MPIABI_THREAD_FUNNELED = 1, MPIABI_THREAD_SERIALIZED = 2,
                 MPIABI_THREAD_MULTIPLE = 3;
extern const void* const MPIABI_COMM_WORLD = &ompi_mpi_comm_world;
extern const Op* const MPIABI_SUM = &operation<TUTTI_SUM>;
extern const Op* const MPIABI_PROD = &operation<TUTTI_PROD>;
extern const Op* const MPIABI_MIN = &operation<TUTTI_MIN>;
extern const Op* const MPIABI_MAX = &operation<TUTTI_MAX>;
extern const Datatype* const MPIABI_BYTE = &datatype<TUTTI_UINT8>;
extern const Datatype* const MPIABI_INT8_T = &datatype<TUTTI_INT8>;
extern const Datatype* const MPIABI_INT16_T = &datatype<TUTTI_INT16>;
extern const Datatype* const MPIABI_INT32_T = &datatype<TUTTI_INT32>;
extern const Datatype* const MPIABI_INT64_T = &datatype<TUTTI_INT64>;
extern const Datatype* const MPIABI_UINT8_T = &datatype<TUTTI_UINT8>;
extern const Datatype* const MPIABI_UINT16_T = &datatype<TUTTI_UINT16>;
extern const Datatype* const MPIABI_UINT32_T = &datatype<TUTTI_UINT32>;
extern const Datatype* const MPIABI_UINT64_T = &datatype<TUTTI_UINT64>;
extern const Datatype* const MPIABI_FLOAT = &datatype<TUTTI_FLOAT32>;
extern const Datatype* const MPIABI_DOUBLE = &datatype<TUTTI_FLOAT64>;
extern const Datatype* const MPIABI_C_COMPLEX = &datatype<TUTTI_COMPLEX64>;
extern const Datatype* const MPIABI_C_DOUBLE_COMPLEX = &datatype<TUTTI_COMPLEX128>;
// NOLINTEND(readability-redundant-declaration)

// The trampoline calls this when it loads a library.
void mpiwrapper_export_fortran_constants_() { is_bound = true; }
int tutti_mpi_is_bound() { return is_bound ? 1 : 0; }

// XLA splits MPI_COMM_WORLD when it first needs a group, but only on the members of that group, and
// passes no more than the first member and the caller's position. A collective split would pair
// such calls wrongly whenever the ranks' groups are not new at the same time, and sum over the
// wrong ranks. So tutti.jax names the members beforehand, and the split is local.
void tutti_mpi_prepare_split(const int* members, int count) {
  next_split = &Comm::create({members, members + count}, 1);
}

int MPIABI_Comm_split(const void* /*comm*/, int /*color*/, int key, const void** part) {
  const Comm* comm = next_split.exchange(nullptr);
  if (comm == nullptr || comm->rank() != key)
    end_job(
        "MPI_Comm_split: XLA needs a group that tutti.jax has not found in the compiled program");
  *part = comm;
  return success;
}

int MPIABI_Init_thread(int* /*argc*/, char*** /*argv*/, int /*required*/, int* provided) {
  *provided = MPIABI_THREAD_MULTIPLE;
  return init();
}
int MPIABI_Finalize() { return success; }  // See leave_at_exit.

// XLA refuses to split on any other thread than the main one, which is a limit only of some MPIs.
int MPIABI_Is_thread_main(int* is_main) {
  *is_main = 1;
  return success;
}

// No function returns a failure, so XLA has none to ask about.
int MPIABI_Error_string(int code, char* text, int* length) {
  constexpr size_t capacity = 1024;
  *length = std::snprintf(text, capacity, "MPI status %d", code);
  return success;
}

int MPIABI_Comm_rank(const void* comm, int* rank) { return comm_rank(comm, rank); }
int MPIABI_Comm_size(const void* comm, int* size) { return comm_size(comm, size); }
int MPIABI_Comm_free(const void** comm) { return comm_free(comm); }

int MPIABI_Allreduce(const void* in, void* out, int count, const Datatype* type, const Op* op,
                     const void* comm) {
  return allreduce(in, out, count, type, op, comm);
}

int MPIABI_Allgather(const void* in, int in_count, const Datatype* in_type, void* out,
                     int out_count, const Datatype* out_type, const void* comm) {
  return allgather(in, in_count, in_type, out, out_count, out_type, comm);
}

int MPIABI_Reduce_scatter(const void* in, void* out, const int* counts, const Datatype* type,
                          const Op* op, const void* handle) {
  constexpr const char* function = "MPI_Reduce_scatter";
  Comm& comm = comm_of(handle);
  if (std::count(counts, counts + comm.size(), counts[0]) != comm.size())
    end_job("MPI_Reduce_scatter: only equal counts are supported");
  const tutti_dtype dtype = dtype_of(function, type);
  prepare_output(out, count_of(function, counts[0]), dtype);
  comm.collective(function, [&](tutti_comm* group) {
    return tutti_reduce_scatter(group, in, out, counts[0], dtype, op_of(function, op, dtype),
                                nullptr, nullptr);
  });
  return success;
}

// An MPI_Request is a work handle.
int MPIABI_Isend(const void* in, int count, const Datatype* type, int peer, int tag,
                 const void* comm, tutti_work** request) {
  const std::shared_lock guard = Comm::begin_call("MPI_Isend");
  send("MPI_Isend", {in, count, type, peer, tag, comm}, nullptr, request);
  return success;
}

int MPIABI_Irecv(void* out, int count, const Datatype* type, int peer, int tag, const void* comm,
                 tutti_work** request) {
  const std::shared_lock guard = Comm::begin_call("MPI_Irecv");
  receive("MPI_Irecv", {out, count, type, peer, tag, comm}, nullptr, request);
  return success;
}

int MPIABI_Wait(tutti_work** request, void* /*status*/) {
  check("MPI_Wait", tutti_work_wait(*request));
  check("MPI_Wait", tutti_work_release(std::exchange(*request, nullptr)));
  return success;
}

int MPIABI_Sendrecv(const void* in, int in_count, const Datatype* in_type, int target, int in_tag,
                    void* out, int out_count, const Datatype* out_type, int source, int out_tag,
                    const void* comm, void* /*status*/) {
  constexpr const char* function = "MPI_Sendrecv";
  const std::shared_lock guard = Comm::begin_call(function);
  tutti_options both{.struct_size = sizeof both};
  check(function, tutti_batch_create(job_comm(), &both.batch));
  receive(function, {out, out_count, out_type, source, out_tag, comm}, &both, nullptr);
  send(function, {in, in_count, in_type, target, in_tag, comm}, &both, nullptr);
  check(function, tutti_batch_post(both.batch, nullptr));
  check(function, tutti_batch_destroy(both.batch));
  return success;
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace tutti::mpi
