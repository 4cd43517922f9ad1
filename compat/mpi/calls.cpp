#include "compat/mpi/calls.hpp"

#include <unistd.h>

#include <cstdlib>

namespace tutti::mpi {
namespace {

pid_t joined_process = 0;

// The frameworks call MPI_Finalize while they may still have calls queued, and also on the way out
// of an uncaught exception. So a rank leaves only here, where the exit status is known.
void leave_at_exit(int status, void* /*context*/) {
  if (getpid() != joined_process) return;
  if (status != 0) return abort_job(fmt::format("it exits with status {}", status));
  Comm::leave();
  announce_exit();
}

}  // namespace

const char ompi_mpi_comm_world = 0;

Comm& comm_of(const void* handle) {
  if (handle == nullptr) end_job("an MPI function was given MPI_COMM_NULL");
  return handle == &ompi_mpi_comm_world ? Comm::world() : *static_cast<Comm*>(const_cast<void*>(handle));
}

size_t count_of(const char* function, int count) {
  if (count < 0) end_job(fmt::format("{}: the count is not below 2^31, MPI's limit", function));
  return count;
}

tutti_dtype dtype_of(const char* function, const Datatype* handle) {
  if (handle == nullptr) end_job(fmt::format("{}: the datatype is not supported", function));
  return handle->dtype;
}

tutti_op op_of(const char* function, const Op* handle, tutti_dtype dtype) {
  if (handle == nullptr || handle->only_for.value_or(dtype) != dtype)
    end_job(fmt::format("{}: the operator is not supported for this datatype", function));
  return handle->op;
}

int init() {
  if (job_comm() != nullptr) return success;
  tutti_comm* parent = nullptr;
  check("MPI_Init", tutti_comm_init(nullptr, &parent));
  check("MPI_Init", tutti_mpi_join(parent));
  check("MPI_Init", tutti_comm_destroy(parent));
  return success;
}

int allreduce(const void* in, void* out, int count, const Datatype* type, const Op* op,
              const void* comm) {
  constexpr const char* function = "MPI_Allreduce";
  const tutti_dtype dtype = dtype_of(function, type);
  comm_of(comm).collective(function, [&](tutti_comm* group) {
    return tutti_allreduce(group, in == in_place ? out : in, out, count_of(function, count), dtype,
                           op_of(function, op, dtype), nullptr, nullptr);
  });
  return success;
}

int allgather(const void* in, int in_count, const Datatype* in_type, void* out, int out_count,
              const Datatype* out_type, const void* comm) {
  constexpr const char* function = "MPI_Allgather";
  if (in == in_place || in_count != out_count || in_type != out_type)
    end_job("MPI_Allgather: both buffers must be given, with one count and one datatype");
  comm_of(comm).collective(function, [&](tutti_comm* group) {
    return tutti_allgather(group, in, out, count_of(function, in_count),
                           dtype_of(function, in_type), nullptr, nullptr);
  });
  return success;
}

int comm_rank(const void* comm, int* rank) {
  *rank = comm_of(comm).rank();
  return success;
}

int comm_size(const void* comm, int* size) {
  *size = comm_of(comm).size();
  return success;
}

int comm_free(const void** comm) {
  comm_of(std::exchange(*comm, nullptr)).free();
  return success;
}

tutti_status tutti_mpi_join(tutti_comm* parent) {
  const tutti_status status = join_job(parent);
  if (status != TUTTI_OK) return status;
  joined_process = getpid();
  on_exit(leave_at_exit, nullptr);
  return TUTTI_OK;
}

void tutti_mpi_leave() { Comm::leave(); }

void tutti_mpi_end(const char* cause) { end_job(cause); }

// Each function that an ABI lacks calls this. See CMakeLists.txt.
extern "C" [[noreturn]] void end_for_missing_function(const char* function) {
  end_job(fmt::format("{} is not implemented: tutti has only the part of MPI that JAX and MLX use",
                      function));
}

}  // namespace tutti::mpi
