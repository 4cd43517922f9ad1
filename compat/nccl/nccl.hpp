// NCCL's ABI, as far as this library has it. tests/nccl compares it with the real nccl.h.
#pragma once

#include <climits>
#include <cstddef>

namespace tutti::nccl {

// NCCL 2.27.3. A later number would promise one-sided calls, and the API for use inside kernels.
inline constexpr int version_code = 22703;

class Comm;
struct Registration;
using ncclComm_t = Comm*;
using ncclWindow_t = Registration*;
using cudaStream_t = void*;

struct ncclUniqueId {
  char internal[128];
};

// NOLINTBEGIN(performance-enum-size): a C caller passes each as an int.
enum ncclResult_t : int {
  ncclSuccess,
  ncclUnhandledCudaError,
  ncclSystemError,
  ncclInternalError,
  ncclInvalidArgument,
  ncclInvalidUsage,
  ncclRemoteError,
  ncclInProgress,
};

enum ncclDataType_t : int {
  ncclInt8,
  ncclUint8,
  ncclInt32,
  ncclUint32,
  ncclInt64,
  ncclUint64,
  ncclFloat16,
  ncclFloat32,
  ncclFloat64,
  ncclBfloat16,
  ncclFloat8e4m3,
  ncclFloat8e5m2,
  ncclNumTypes,
};

// The values from ncclNumOps on are premultiplied sums.
enum ncclRedOp_t : int { ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg, ncclNumOps };

enum ncclScalarResidence_t : int { ncclScalarDevice, ncclScalarHostImmediate };
// NOLINTEND(performance-enum-size)

inline constexpr int no_color = -1;
inline constexpr int shrink_abort = 1;
inline constexpr unsigned config_magic = 0xcafebeef;
inline constexpr unsigned estimate_magic = 0x74685283;
inline constexpr float no_estimate = -1;
inline constexpr int config_undefined = INT_MIN;

// The fields of NCCL 2.27. A program's own struct may be shorter or longer, as `size` says.
struct ncclConfig_t {
  size_t size;
  unsigned magic;
  unsigned version;
  int blocking;
  int cgaClusterSize;
  int minCTAs;
  int maxCTAs;
  const char* netName;
  int splitShare;
  int trafficClass;
  const char* commName;
};

struct ncclSimInfo_t {
  size_t size;
  unsigned magic;
  unsigned version;
  float estimatedTime;
};

// F(result, name, parameters) for each function that works. functions.txt has the names of all.
// clang-format off
#define TUTTI_NCCL_FUNCTIONS(F)                                                                    \
  F(ncclResult_t, ncclGetVersion, (int* version))                                                  \
  F(const char*, ncclGetErrorString, (ncclResult_t result))                                        \
  F(const char*, ncclGetLastError, (ncclComm_t comm))                                              \
  F(ncclResult_t, ncclGetUniqueId, (ncclUniqueId* id))                                             \
  F(ncclResult_t, ncclCommInitRank, (ncclComm_t* comm, int size, ncclUniqueId id, int rank))       \
  F(ncclResult_t, ncclCommInitRankConfig,                                                          \
    (ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t* config))                 \
  F(ncclResult_t, ncclCommInitRankScalable,                                                        \
    (ncclComm_t* comm, int size, int rank, int id_count, ncclUniqueId* ids, ncclConfig_t* config)) \
  F(ncclResult_t, ncclCommInitAll, (ncclComm_t* comms, int size, const int* devices))              \
  F(ncclResult_t, ncclCommSplit,                                                                   \
    (ncclComm_t comm, int color, int key, ncclComm_t* part, ncclConfig_t* config))                 \
  F(ncclResult_t, ncclCommShrink,                                                                  \
    (ncclComm_t comm, int* excluded, int count, ncclComm_t* part, ncclConfig_t* config, int flags))\
  F(ncclResult_t, ncclCommRevoke, (ncclComm_t comm, int flags))                                    \
  F(ncclResult_t, ncclCommFinalize, (ncclComm_t comm))                                             \
  F(ncclResult_t, ncclCommDestroy, (ncclComm_t comm))                                              \
  F(ncclResult_t, ncclCommAbort, (ncclComm_t comm))                                                \
  F(ncclResult_t, ncclCommGetAsyncError, (ncclComm_t comm, ncclResult_t* error))                   \
  F(ncclResult_t, ncclCommCount, (ncclComm_t comm, int* count))                                    \
  F(ncclResult_t, ncclCommUserRank, (ncclComm_t comm, int* rank))                                  \
  F(ncclResult_t, ncclCommCuDevice, (ncclComm_t comm, int* device))                                \
  F(ncclResult_t, ncclMemAlloc, (void** memory, size_t bytes))                                     \
  F(ncclResult_t, ncclMemFree, (void* memory))                                                     \
  F(ncclResult_t, ncclCommRegister, (ncclComm_t comm, void* memory, size_t bytes, void** handle))  \
  F(ncclResult_t, ncclCommDeregister, (ncclComm_t comm, void* handle))                             \
  F(ncclResult_t, ncclCommWindowRegister,                                                          \
    (ncclComm_t comm, void* memory, size_t bytes, ncclWindow_t* window, int flags))                \
  F(ncclResult_t, ncclCommWindowDeregister, (ncclComm_t comm, ncclWindow_t window))                \
  F(ncclResult_t, ncclRedOpCreatePreMulSum,                                                        \
    (ncclRedOp_t* op, void* scalar, ncclDataType_t type, ncclScalarResidence_t residence,          \
     ncclComm_t comm))                                                                             \
  F(ncclResult_t, ncclRedOpDestroy, (ncclRedOp_t op, ncclComm_t comm))                             \
  F(ncclResult_t, ncclAllReduce,                                                                   \
    (const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,                 \
     ncclComm_t comm, cudaStream_t stream))                                                        \
  F(ncclResult_t, ncclReduce,                                                                      \
    (const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,       \
     ncclComm_t comm, cudaStream_t stream))                                                        \
  F(ncclResult_t, ncclReduceScatter,                                                               \
    (const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,                 \
     ncclComm_t comm, cudaStream_t stream))                                                        \
  F(ncclResult_t, ncclBroadcast,                                                                   \
    (const void* in, void* out, size_t count, ncclDataType_t type, int root, ncclComm_t comm,      \
     cudaStream_t stream))                                                                         \
  F(ncclResult_t, ncclBcast,                                                                       \
    (void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,                   \
     cudaStream_t stream))                                                                         \
  F(ncclResult_t, ncclAllGather,                                                                   \
    (const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,                \
     cudaStream_t stream))                                                                         \
  F(ncclResult_t, ncclAlltoAll,                                                                    \
    (const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,                \
     cudaStream_t stream))                                                                         \
  F(ncclResult_t, ncclGather,                                                                      \
    (const void* in, void* out, size_t count, ncclDataType_t type, int root, ncclComm_t comm,      \
     cudaStream_t stream))                                                                         \
  F(ncclResult_t, ncclScatter,                                                                     \
    (const void* in, void* out, size_t count, ncclDataType_t type, int root, ncclComm_t comm,      \
     cudaStream_t stream))                                                                         \
  F(ncclResult_t, ncclSend,                                                                        \
    (const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,                 \
     cudaStream_t stream))                                                                         \
  F(ncclResult_t, ncclRecv,                                                                        \
    (void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream))\
  F(ncclResult_t, ncclGroupStart, ())                                                              \
  F(ncclResult_t, ncclGroupEnd, ())                                                                \
  F(ncclResult_t, ncclGroupSimulateEnd, (ncclSimInfo_t* estimate))
// clang-format on

// A file that has included the real nccl.h has these names already, with that header's types.
#ifndef NCCL_H_
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define TUTTI_NCCL_DECLARE(result, name, parameters) \
  extern "C" [[gnu::visibility("default")]] result name parameters;
TUTTI_NCCL_FUNCTIONS(TUTTI_NCCL_DECLARE)
#undef TUTTI_NCCL_DECLARE
#endif

}  // namespace tutti::nccl
