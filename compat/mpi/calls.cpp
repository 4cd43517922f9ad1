#include "compat/mpi/calls.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

namespace tutti::mpi {
namespace {

pid_t joined_process = 0;

// The frameworks call MPI_Finalize while they may still have calls queued, and also on the way out
// of an uncaught exception. So a rank leaves only here, where the exit status is known.
void leave_at_exit(int status, void* /*context*/) {
  if (getpid() != joined_process) return;
  status &= 0xff;
  if (status != 0) return abort_job(fmt::format("it exits with status {}", status));
  Comm::leave();
  announce_exit();
}

const Comm& comm_of_message(const char* function, const Message& message) {
  if (message.tag != 0) end_job(fmt::format("{}: only the tag 0 is supported", function));
  return comm_of(message.comm);
}

size_t size_of(tutti_dtype dtype) {
  constexpr std::array<uint8_t, 17> sizes{1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 2, 1, 1, 8, 16};
  return sizes.at(dtype);
}

}  // namespace

const char ompi_mpi_comm_world = 0;

Comm& comm_of(const void* handle) {
  if (handle == nullptr) end_job("an MPI function was given MPI_COMM_NULL");
  return handle == &ompi_mpi_comm_world ? Comm::world()
                                        : *static_cast<Comm*>(const_cast<void*>(handle));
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

void prepare_output(void* out, size_t count, tutti_dtype dtype) {
  constexpr size_t min_bytes = 32 << 20;  // Below this, malloc reuses its memory.
  constexpr size_t huge_page = 2 << 20;
  size_t bytes = count * size_of(dtype);
  if (bytes >= min_bytes && std::align(huge_page, huge_page, out, bytes) != nullptr)
    madvise(out, bytes / huge_page * huge_page, MADV_HUGEPAGE);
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
  prepare_output(out, count_of(function, count), dtype);
  comm_of(comm).collective(function, [&](tutti_comm* group) {
    return tutti_allreduce(group, in == in_place ? out : in, out, count, dtype,
                           op_of(function, op, dtype), nullptr, nullptr);
  });
  return success;
}

int allgather(const void* in, int in_count, const Datatype* in_type, void* out, int out_count,
              const Datatype* out_type, const void* comm) {
  constexpr const char* function = "MPI_Allgather";
  if (in == in_place || in_count != out_count || in_type != out_type)
    end_job("MPI_Allgather: both buffers must be given, with one count and one datatype");
  const tutti_dtype dtype = dtype_of(function, in_type);
  prepare_output(out, count_of(function, in_count) * comm_of(comm).size(), dtype);
  comm_of(comm).collective(function, [&](tutti_comm* group) {
    return tutti_allgather(group, in, out, in_count, dtype, nullptr, nullptr);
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

void send(const char* function, const Message& message, const tutti_options* options,
          tutti_work** work) {
  const Comm& comm = comm_of_message(function, message);
  check(function, tutti_send(job_comm(), message.buffer, count_of(function, message.count),
                             dtype_of(function, message.type), comm.member(function, message.peer),
                             comm.tag(), options, work));
}

void receive(const char* function, const Message& message, const tutti_options* options,
             tutti_work** work) {
  const Comm& comm = comm_of_message(function, message);
  void* const out = const_cast<void*>(message.buffer);
  const tutti_dtype dtype = dtype_of(function, message.type);
  prepare_output(out, count_of(function, message.count), dtype);
  check(function, tutti_recv(job_comm(), out, message.count, dtype,
                             comm.member(function, message.peer), comm.tag(), options, work));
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
