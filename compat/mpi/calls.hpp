// The MPI functions that both ABIs have, and the handles that they share. Each function returns
// MPI_SUCCESS, or ends the job.
#pragma once

#include <fmt/format.h>

#include <optional>

#include "compat/mpi/comm.hpp"
#include "compat/mpi/job.hpp"

namespace tutti::mpi {

inline constexpr int success = 0;
inline const void* const in_place = reinterpret_cast<const void*>(1);

// What an MPI_Datatype points to.
struct Datatype {
  tutti_dtype dtype;
};

// What an MPI_Op points to. One from MPI_Op_create is good for a single type.
struct Op {
  tutti_op op;
  std::optional<tutti_dtype> only_for;
};

// MPI_COMM_WORLD is this object's address, since an ABI needs it before the job is known.
extern "C" TUTTI_API const char ompi_mpi_comm_world;
Comm& comm_of(const void* handle);

// These three check an argument of `function`.
size_t count_of(const char* function, int count);
tutti_dtype dtype_of(const char* function, const Datatype* handle);
tutti_op op_of(const char* function, const Op* handle, tutti_dtype dtype);

// The frameworks map new memory for each large result, and its page faults take several times as
// long as the call itself. This asks for huge pages, as NumPy does for its arrays.
void prepare_output(void* out, size_t count, tutti_dtype dtype);

// Joins the job that the launcher describes, unless tutti_mpi_join has been called.
int init();
int allreduce(const void* in, void* out, int count, const Datatype* type, const Op* op,
              const void* comm);
int allgather(const void* in, int in_count, const Datatype* in_type, void* out, int out_count,
              const Datatype* out_type, const void* comm);
int comm_rank(const void* comm, int* rank);
int comm_size(const void* comm, int* size);
int comm_free(const void** comm);

// For python/tutti/_mpi.py.
extern "C" {
// As MPI_Init, with the ranks and the settings of `parent`, over which it is collective.
TUTTI_API tutti_status tutti_mpi_join(tutti_comm* parent);
// Says that this rank will make no more calls, though it does not exit yet.
TUTTI_API void tutti_mpi_leave();
[[noreturn]] TUTTI_API void tutti_mpi_end(const char* cause);
}

// One send or receive. The frameworks use only the tag 0, so no other is offered.
struct Message {
  const void* buffer;
  int count;
  const Datatype* type;
  int peer;
  int tag;
  const void* comm;
};
// The caller holds Comm::begin_call. The last two arguments are those of tutti_send and tutti_recv.
void send(const char* function, const Message& message, const tutti_options* options,
          tutti_work** work);
void receive(const char* function, const Message& message, const tutti_options* options,
             tutti_work** work);

}  // namespace tutti::mpi
