// Compares tutti's declarations with NVIDIA's. This file compiles only if they agree.
#include <nccl.h>

#include <type_traits>

#include "compat/nccl/nccl.hpp"

namespace {

namespace ours = tutti::nccl;

// What tutti's header has in the place of one of NVIDIA's types.
template <class T>
struct Counterpart : std::type_identity<T> {};
template <class T>
struct Counterpart<T*> : std::add_pointer<typename Counterpart<T>::type> {};
template <class Result, class... Parameters>
struct Counterpart<Result(Parameters...)> : std::type_identity<typename Counterpart<Result>::type(
                                                typename Counterpart<Parameters>::type...)> {};
template <>
struct Counterpart<ncclConfig_t> : std::type_identity<ours::ncclConfig_t> {};

#define SAME_TYPE(name)                                         \
  template <>                                                   \
  struct Counterpart<name> : std::type_identity<ours::name> {}; \
  static_assert(sizeof(name) == sizeof(ours::name) && alignof(name) == alignof(ours::name))
SAME_TYPE(cudaStream_t);
SAME_TYPE(ncclComm_t);
SAME_TYPE(ncclDataType_t);
SAME_TYPE(ncclRedOp_t);
SAME_TYPE(ncclResult_t);
SAME_TYPE(ncclScalarResidence_t);
SAME_TYPE(ncclSimInfo_t);
SAME_TYPE(ncclUniqueId);
SAME_TYPE(ncclWindow_t);

#define SAME_VALUE(name) (int(name) == int(ours::name))
static_assert(SAME_VALUE(ncclSuccess) && SAME_VALUE(ncclUnhandledCudaError) &&
              SAME_VALUE(ncclSystemError) && SAME_VALUE(ncclInternalError) &&
              SAME_VALUE(ncclInvalidArgument) && SAME_VALUE(ncclInvalidUsage) &&
              SAME_VALUE(ncclRemoteError) && SAME_VALUE(ncclInProgress));
static_assert(SAME_VALUE(ncclInt8) && SAME_VALUE(ncclUint8) && SAME_VALUE(ncclInt32) &&
              SAME_VALUE(ncclUint32) && SAME_VALUE(ncclInt64) && SAME_VALUE(ncclUint64) &&
              SAME_VALUE(ncclFloat16) && SAME_VALUE(ncclFloat32) && SAME_VALUE(ncclFloat64) &&
              SAME_VALUE(ncclBfloat16) && SAME_VALUE(ncclFloat8e4m3) &&
              SAME_VALUE(ncclFloat8e5m2) && SAME_VALUE(ncclNumTypes));
static_assert(SAME_VALUE(ncclSum) && SAME_VALUE(ncclProd) && SAME_VALUE(ncclMax) &&
              SAME_VALUE(ncclMin) && SAME_VALUE(ncclAvg) && SAME_VALUE(ncclNumOps));
static_assert(SAME_VALUE(ncclScalarDevice) && SAME_VALUE(ncclScalarHostImmediate));

static_assert(ours::no_color == NCCL_SPLIT_NOCOLOR && ours::shrink_abort == NCCL_SHRINK_ABORT);
constexpr ncclConfig_t initial_config = NCCL_CONFIG_INITIALIZER;
static_assert(ours::config_magic == initial_config.magic &&
              ours::config_undefined == initial_config.blocking);

constexpr ncclSimInfo_t initial_estimate = NCCL_SIM_INFO_INITIALIZER;
static_assert(ours::estimate_magic == initial_estimate.magic &&
              ours::no_estimate == initial_estimate.estimatedTime);

#define SAME_FIELD(name)                                                              \
  static_assert(offsetof(ncclConfig_t, name) == offsetof(ours::ncclConfig_t, name) && \
                std::is_same_v<decltype(ncclConfig_t::name), decltype(ours::ncclConfig_t::name)>)
SAME_FIELD(size);
SAME_FIELD(magic);
SAME_FIELD(version);
SAME_FIELD(blocking);
SAME_FIELD(cgaClusterSize);
SAME_FIELD(minCTAs);
SAME_FIELD(maxCTAs);
SAME_FIELD(netName);
SAME_FIELD(splitShare);
SAME_FIELD(trafficClass);
SAME_FIELD(commName);
static_assert(sizeof(ours::ncclConfig_t) <= sizeof(ncclConfig_t));

}  // namespace

// In this namespace the list's types are tutti's.
namespace tutti::nccl {

// NOLINTBEGIN(bugprone-macro-parentheses)
#define SAME_SIGNATURE(result, name, parameters) \
  static_assert(std::is_same_v<Counterpart<decltype(::name)>::type, result parameters>, #name);
// NOLINTEND(bugprone-macro-parentheses)
TUTTI_NCCL_FUNCTIONS(SAME_SIGNATURE)

}  // namespace tutti::nccl
