// NCCL's collectives, sends and receives, and its operators.
#include <array>
#include <cstring>

#include "compat/nccl/group.hpp"

namespace tutti::nccl {
namespace {

using enum Call::Kind;

struct Type {
  tutti_dtype dtype;
  size_t size;
};

Type type_of(ncclDataType_t type) {
  static constexpr std::array<Type, ncclNumTypes> types{{{TUTTI_INT8, 1},
                                                         {TUTTI_UINT8, 1},
                                                         {TUTTI_INT32, 4},
                                                         {TUTTI_UINT32, 4},
                                                         {TUTTI_INT64, 8},
                                                         {TUTTI_UINT64, 8},
                                                         {TUTTI_FLOAT16, 2},
                                                         {TUTTI_FLOAT32, 4},
                                                         {TUTTI_FLOAT64, 8},
                                                         {TUTTI_BFLOAT16, 2},
                                                         {TUTTI_FLOAT8_E4M3, 1},
                                                         {TUTTI_FLOAT8_E5M2, 1}}};
  if (size_t(type) >= types.size()) refuse("datatype is {}, which is no ncclDataType_t", int(type));
  return types[type];
}

void set_operator(Call& call, ncclRedOp_t op, ncclDataType_t type) {
  static constexpr std::array built_in{TUTTI_SUM, TUTTI_PROD, TUTTI_MAX, TUTTI_MIN, TUTTI_AVG};
  if (size_t(op) < built_in.size()) {
    call.op = built_in[op];
    return;
  }
  call.scalar = call.comm->scalar_of(op);
  if (call.scalar.type != type)
    refuse("op was made for datatype {}, but this call has {}", int(call.scalar.type), int(type));
}

// An empty send or receive must not block a program whose others are on streams.
tutti_memory memory_of_empty(const Call& call) {
  const bool uses_gpu = has_gpu() && (call.stream != nullptr || current_device());
  return call.comm->memory_of_last_call().value_or(uses_gpu ? TUTTI_MEMORY_CUDA
                                                            : TUTTI_MEMORY_HOST);
}

// If one buffer is CUDA memory, so is the call, and tutti refuses it unless the other is too.
template <Call::Kind Kind>
tutti_memory memory_of_buffers(const Call& call) {
  const bool is_root = call.peer == call.comm->rank();
  const bool reads = Kind != receive && (is_root || (Kind != broadcast && Kind != scatter));
  const bool writes = Kind != send && (is_root || (Kind != reduce && Kind != gather));
  if (reads && call.in == nullptr) refuse("sendbuff is null");
  if (writes && call.out == nullptr) refuse("recvbuff is null");
  if (!has_gpu()) return TUTTI_MEMORY_HOST;
  if (reads && memory_of(call.in) == TUTTI_MEMORY_CUDA) return TUTTI_MEMORY_CUDA;
  if (writes && !(reads && call.out == call.in) && memory_of(call.out) == TUTTI_MEMORY_CUDA)
    return TUTTI_MEMORY_CUDA;
  if (is_capturing(call.stream))
    throw Error(ncclInvalidUsage, "a call on host memory cannot be captured in a graph");
  return TUTTI_MEMORY_HOST;
}

template <Call::Kind Kind>
ncclResult_t make_call(const char* function, const void* in, void* out, size_t count,
                       ncclDataType_t type, ncclRedOp_t op, int peer, ncclComm_t handle,
                       cudaStream_t stream) {
  return guarded_in_group(function, [&] {
    Comm& comm = Comm::of(handle).ready();
    if (comm.is_revoked()) throw Error(ncclInvalidUsage, "comm has been revoked");
    const auto [dtype, size] = type_of(type);
    Call call{Kind, &comm, in, out, count, dtype, TUTTI_SUM, peer, stream, TUTTI_MEMORY_HOST, {}};
    if (op != ncclSum) set_operator(call, op, type);
    if (peer < 0 || peer >= comm.size()) {
      refuse("{} is {}, but the ranks are 0 to {}", call.is_message() ? "peer" : "root", peer,
             comm.size() - 1);
    }
    // NCCL drops an empty collective, so not every rank has to make it.
    if (count == 0 && !call.is_message()) return;
    // NCCL sends bytes, so the two ends of a message may name different types.
    if (call.is_message()) {
      if (__builtin_mul_overflow(count, size, &call.count))
        refuse("count is {}, which is more than memory can hold", count);
      call.dtype = TUTTI_UINT8;
    }
    call.memory = count == 0 ? memory_of_empty(call) : memory_of_buffers<Kind>(call);
    submit(call);
    if (count != 0) comm.memory_of_last_call() = call.memory;
  });
}

}  // namespace

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return make_call<allreduce>(__func__, in, out, count, type, op, 0, comm, stream);
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return make_call<reduce>(__func__, in, out, count, type, op, root, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return make_call<reduce_scatter>(__func__, in, out, count, type, op, 0, comm, stream);
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return make_call<broadcast>(__func__, in, out, count, type, ncclSum, root, comm, stream);
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return make_call<broadcast>(__func__, buffer, buffer, count, type, ncclSum, root, comm, stream);
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return make_call<allgather>(__func__, in, out, count, type, ncclSum, 0, comm, stream);
}

ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  return make_call<alltoall>(__func__, in, out, count, type, ncclSum, 0, comm, stream);
}

ncclResult_t ncclGather(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return make_call<gather>(__func__, in, out, count, type, ncclSum, root, comm, stream);
}

ncclResult_t ncclScatter(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                         ncclComm_t comm, cudaStream_t stream) {
  return make_call<scatter>(__func__, in, out, count, type, ncclSum, root, comm, stream);
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return make_call<send>(__func__, in, nullptr, count, type, ncclSum, peer, comm, stream);
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return make_call<receive>(__func__, nullptr, out, count, type, ncclSum, peer, comm, stream);
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  return guarded(__func__, [&] {
    required(op, "op");
    if (scalar == nullptr) refuse("scalar is null");
    const size_t size = type_of(type).size;
    Scalar kept{type, scalar};
    if (residence == ncclScalarHostImmediate) {
      kept.address = nullptr;
      std::memcpy(&kept.value, scalar, size);
    } else if (residence != ncclScalarDevice) {
      refuse("residence is {}, which is no ncclScalarResidence_t", int(residence));
    }
    *op = Comm::of(comm).add_premultiplied_sum(kept);
  });
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  return guarded(__func__, [&] { Comm::of(comm).remove_premultiplied_sum(op); });
}

}  // namespace tutti::nccl
