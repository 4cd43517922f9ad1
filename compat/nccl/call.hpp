// One collective, send or receive, with its arguments checked and in tutti's terms.
#pragma once

#include <span>

#include "compat/nccl/abi.hpp"
#include "compat/nccl/comm.hpp"

namespace tutti::nccl {

struct Call {
  enum class Kind : uint8_t {
    allreduce,
    reduce,
    reduce_scatter,
    broadcast,
    allgather,
    alltoall,
    gather,
    scatter,
    send,
    receive,
  };

  [[nodiscard]] bool is_message() const { return kind >= Kind::send; }

  Kind kind;
  Comm* comm;
  const void* in;
  void* out;
  size_t count;
  tutti_dtype dtype;
  tutti_op op;
  int peer;  // Or the root.
  cudaStream_t stream;
  tutti_memory memory;
  Scalar scalar;
};

// Returns when calls on host memory are done, and those on CUDA memory are on their streams.
void launch(const Call& call);
// The same for a group's calls, which all advance together.
void launch(std::span<const Call> calls);

}  // namespace tutti::nccl
