// Devices, their primary contexts, errors and modes.
#include <fmt/core.h>
#include <unistd.h>

#include <cstring>
#include <sstream>

#include "tests/cuda/stand_in/state.hpp"

namespace tutti::stand_in {
namespace {

thread_local std::vector<CUcontext> context_stack;
thread_local bool is_in_callback = false;

struct Fault {
  std::string function;
  int successes = 0;
  CUresult error = CUDA_SUCCESS;
};
Fault& fault = *new Fault;

struct ErrorText {
  CUresult error;
  const char* name;
  const char* text;
};
#define TUTTI_ERROR(error, text) \
  { error, #error, text }
constexpr ErrorText error_texts[] = {
    TUTTI_ERROR(CUDA_ERROR_INVALID_VALUE, "invalid argument"),
    TUTTI_ERROR(CUDA_ERROR_OUT_OF_MEMORY, "out of memory"),
    TUTTI_ERROR(CUDA_ERROR_NOT_INITIALIZED, "initialization error"),
    TUTTI_ERROR(CUDA_ERROR_NO_DEVICE, "no CUDA-capable device is detected"),
    TUTTI_ERROR(CUDA_ERROR_INVALID_CONTEXT, "invalid device context"),
    TUTTI_ERROR(CUDA_ERROR_INVALID_HANDLE, "invalid resource handle"),
    TUTTI_ERROR(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, "peer access is not supported"),
    TUTTI_ERROR(CUDA_ERROR_ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    TUTTI_ERROR(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned address"),
    TUTTI_ERROR(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, "too many resources requested for launch"),
    TUTTI_ERROR(CUDA_ERROR_INVALID_DEVICE, "invalid device ordinal"),
    TUTTI_ERROR(CUDA_ERROR_NOT_FOUND, "named symbol not found"),
    TUTTI_ERROR(CUDA_ERROR_NOT_SUPPORTED, "operation not supported"),
    TUTTI_ERROR(CUDA_ERROR_ILLEGAL_STATE, "the operation is not allowed in this state"),
    TUTTI_ERROR(CUDA_ERROR_CAPTURED_EVENT, "the event was last recorded in a capture"),
    TUTTI_ERROR(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a capture forbids the operation"),
    TUTTI_ERROR(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "an earlier error has ended the capture"),
    TUTTI_ERROR(CUDA_ERROR_STREAM_CAPTURE_MERGE, "two captures would be merged"),
    TUTTI_ERROR(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, "the capture began in another stream"),
    TUTTI_ERROR(CUDA_ERROR_STREAM_CAPTURE_UNJOINED, "the capture has unjoined work"),
    TUTTI_ERROR(CUDA_ERROR_STREAM_CAPTURE_ISOLATION, "the capture would depend on other work"),
    TUTTI_ERROR(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "the legacy stream would depend on a capture"),
    TUTTI_ERROR(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "the capture began on another thread"),
};

CUresult describe(CUresult error, const char* ErrorText::*field, const char** answer) {
  *answer = nullptr;
  for (const ErrorText& entry : error_texts) {
    if (entry.error == error) *answer = entry.*field;
  }
  return *answer != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// A CUdevice is not an ordinal, though the real driver happens to make the two equal.
constexpr CUdevice first_device = 100;

int ordinal_of(CUdevice device) {
  require(device >= first_device && device < first_device + devices, CUDA_ERROR_INVALID_DEVICE);
  return device - first_device;
}

Modes read_modes() {
  const std::map<std::string, bool Modes::*> flags{
      {"waits", &Modes::waits},
      {"lost_writes", &Modes::lost_writes},
      {"wrong_reads", &Modes::wrong_reads},
      {"no_peer_access", &Modes::no_peer_access},
      {"old_driver", &Modes::old_driver},
      {"late_host_nodes", &Modes::late_host_nodes},
      {"unordered_rdma", &Modes::unordered_rdma},
  };
  const char* text = std::getenv("STAND_IN_MODES");
  std::istringstream names(text != nullptr ? text : "");
  Modes chosen;
  for (std::string name; std::getline(names, name, ',');) {
    if (!flags.contains(name)) {
      fmt::print(stderr, "STAND_IN_MODES has the unknown mode '{}'\n", name);
      std::abort();
    }
    chosen.*flags.at(name) = true;
  }
  return chosen;
}

}  // namespace

const Modes& modes() {
  static const Modes chosen = read_modes();
  return chosen;
}

// Small seeds would give related orders, so the count is spread over all the bits.
uint32_t next_seed() {
  static std::atomic<uint64_t> count = 0;
  return count.fetch_add(1, std::memory_order_relaxed) * 0x9e3779b97f4a7c15 >> 32;
}

void run_callback(CUhostFn function, void* argument) {
  is_in_callback = true;
  function(argument);
  is_in_callback = false;
}

// Never destroyed, since streams may outlive `main`.
DriverState& state() {
  static DriverState& one = *new DriverState;
  return one;
}

void undefined_behaviour(std::string_view what) {
  fmt::print(stderr, "the stand-in for CUDA has met undefined behaviour: {}\n", what);
  std::abort();
}

CUresult call(std::string_view function, const std::function<void()>& body) {
  if (is_in_callback) {
    undefined_behaviour(fmt::format("a host function or a destructor calls {}", function));
  }
  // CUDA does not survive a fork.
  if (state().initialized_in != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
  if (const std::lock_guard lock(state().mutex);
      function == fault.function && fault.successes-- == 0) {
    return fault.error;
  }
  try {
    body();
    return CUDA_SUCCESS;
  } catch (const DriverError& error) {
    return error.result;
  }
}

CUcontext current_or_null() { return context_stack.empty() ? nullptr : context_stack.back(); }

CUctx_st& current() {
  CUcontext context = current_or_null();
  require(context != nullptr, CUDA_ERROR_INVALID_CONTEXT);
  check_sticky_error(*context);
  return *context;
}

}  // namespace tutti::stand_in

using namespace tutti::stand_in;

void stand_in_fail(const char* function, int successes, CUresult error) {
  const std::lock_guard lock(state().mutex);
  fault = {function, successes, error};
}

CUresult cuGetErrorName(CUresult error, const char** pStr) {
  return describe(error, &ErrorText::name, pStr);
}

CUresult cuGetErrorString(CUresult error, const char** pStr) {
  return describe(error, &ErrorText::text, pStr);
}

CUresult cuInit(unsigned Flags) {
  modes();
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && *visible == 0) return CUDA_ERROR_NO_DEVICE;
  static std::once_flag once;
  std::call_once(once, [] {
    for (int device = 0; CUctx_st & context : state().contexts) {
      context.device = device++;
      context.legacy = make_stream(&context, true);
    }
    state().initialized_in = getpid();
  });
  return call("cuInit", [&] { require(Flags == 0, CUDA_ERROR_INVALID_VALUE); });
}

CUresult cuDeviceGetCount(int* count) {
  return call("cuDeviceGetCount", [&] { *count = devices; });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return call("cuDeviceGet", [&] { *device = first_device + ordinal_of(first_device + ordinal); });
}

CUresult cuDeviceGetName(char* name, int len, CUdevice dev) {
  return call("cuDeviceGetName", [&] { snprintf(name, len, "stand-in %d", ordinal_of(dev)); });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice dev) {
  return call("cuDeviceGetUuid", [&] { std::memset(uuid, 1 + ordinal_of(dev), sizeof *uuid); });
}

CUresult cuDeviceGetAttribute(int* pi, CUdevice_attribute attrib, CUdevice dev) {
  return call("cuDeviceGetAttribute", [&] {
    ordinal_of(dev);
    static const std::map<CUdevice_attribute, int> values{
        {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, multiprocessors},
        {CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, 1},
        {CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING,
         modes().unordered_rdma ? CU_GPU_DIRECT_RDMA_WRITES_ORDERING_NONE
                                : CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0}};
    require(values.contains(attrib), CUDA_ERROR_INVALID_VALUE);
    *pi = values.at(attrib);
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* pctx, CUdevice dev) {
  return call("cuDevicePrimaryCtxRetain", [&] { *pctx = &state().contexts[ordinal_of(dev)]; });
}

CUresult cuCtxPushCurrent(CUcontext ctx) {
  return call("cuCtxPushCurrent", [&] {
    require(ctx != nullptr, CUDA_ERROR_INVALID_VALUE);
    context_stack.push_back(ctx);
  });
}

CUresult cuCtxPopCurrent(CUcontext* pctx) {
  return call("cuCtxPopCurrent", [&] {
    require(!context_stack.empty(), CUDA_ERROR_INVALID_CONTEXT);
    if (pctx != nullptr) *pctx = context_stack.back();
    context_stack.pop_back();
  });
}

CUresult cuCtxSetCurrent(CUcontext ctx) {
  return call("cuCtxSetCurrent", [&] {
    if (!context_stack.empty()) context_stack.pop_back();
    if (ctx != nullptr) context_stack.push_back(ctx);
  });
}

CUresult cuCtxGetCurrent(CUcontext* pctx) {
  return call("cuCtxGetCurrent", [&] { *pctx = current_or_null(); });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return call("cuCtxGetDevice", [&] { *device = first_device + current().device; });
}

CUresult cuCtxSynchronize() {
  return call("cuCtxSynchronize", [] {
    refuse_capture(current());
    unsafe_call();
    synchronize(current());
    current();
  });
}

CUresult cuCtxEnablePeerAccess(CUcontext peerContext, unsigned Flags) {
  return call("cuCtxEnablePeerAccess", [&] {
    require(Flags == 0, CUDA_ERROR_INVALID_VALUE);
    require(peerContext != nullptr && peerContext != &current(), CUDA_ERROR_INVALID_CONTEXT);
    require(!modes().no_peer_access, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    unsafe_call();
    may_wait_for(current());
    require(!current().peer_access[peerContext->device].exchange(true),
            CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
  });
}
