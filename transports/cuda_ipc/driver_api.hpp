// The uses of CUDA's driver API that the modules cuda_ipc and libtutti_fused_cuda have in common.
#pragma once

#include <fmt/core.h>

#include "transports/cuda_ipc/entry_points.hpp"
#include "transports/cuda_ipc/gpu.hpp"

// The module's kernels. tutti_cuda_module in CMakeLists.txt defines TUTTI_FATBIN for one source.
extern "C" [[gnu::visibility("hidden")]] const char tutti_fatbin[];
#ifdef TUTTI_FATBIN
asm(".section .rodata\n.balign 16\n.hidden tutti_fatbin\ntutti_fatbin:\n.incbin \"" TUTTI_FATBIN
    "\"\n.previous");
#endif

#define TUTTI_CUDA(function, ...) \
  ::tutti::cuda::call(::tutti::cuda::api().function, #function, __VA_ARGS__)

namespace tutti::cuda {

inline void require(CUresult result, const char* function) {
  if (result == CUDA_SUCCESS) return;
  const char *name = nullptr, *text = nullptr;
  api().cuGetErrorName(result, &name);
  api().cuGetErrorString(result, &text);
  const bool absent = result == CUDA_ERROR_NO_DEVICE || result == CUDA_ERROR_STUB_LIBRARY ||
                      result == CUDA_ERROR_NO_BINARY_FOR_GPU || result == CUDA_ERROR_NOT_SUPPORTED;
  throw Failure(absent ? TUTTI_UNSUPPORTED : TUTTI_SYSTEM_ERROR,
                fmt::format("{} gave {} ({}): {}", function, name ? name : "an unknown CUDA error",
                            int(result), text ? text : "the driver has no text for it"));
}

template <class... Parameters>
void call(CUresult (*function)(Parameters...), const char* name,
          std::type_identity_t<Parameters>... arguments) {
  if (function == nullptr) {
    throw Failure(TUTTI_UNSUPPORTED, fmt::format("the NVIDIA driver lacks {}", name));
  }
  require(function(arguments...), name);
}

inline CUstream handle_of(Stream stream) { return static_cast<CUstream>(stream); }

inline CUdevice device_at(int ordinal) {
  CUdevice device = 0;
  TUTTI_CUDA(cuDeviceGet, &device, ordinal);
  return device;
}

// The context is never released, since the caller's memory and streams may live in it.
inline CUcontext primary_context(int ordinal) {
  CUcontext context = nullptr;
  TUTTI_CUDA(cuDevicePrimaryCtxRetain, &context, device_at(ordinal));
  return context;
}

// Makes a context current, and lets this thread allocate and query while another one captures a
// graph. If the context cannot be made current, the next driver call reports why.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context)
      : pushed_(api().cuCtxPushCurrent(context) == CUDA_SUCCESS) {
    api().cuThreadExchangeStreamCaptureMode(&mode_);
  }
  ContextScope(const ContextScope&) = delete;
  ~ContextScope() {
    api().cuThreadExchangeStreamCaptureMode(&mode_);
    if (CUcontext popped = nullptr; pushed_) api().cuCtxPopCurrent(&popped);
  }

 private:
  bool pushed_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// Loading may wait for the device, so a launch that a peer waits for must not do it. A driver that
// lacks cuFuncLoad has loaded the kernel in cuModuleGetFunction.
inline CUfunction load_kernel(CUmodule module, const char* name) {
  CUfunction kernel = nullptr;
  TUTTI_CUDA(cuModuleGetFunction, &kernel, module, name);
  if (api().cuFuncLoad != nullptr) TUTTI_CUDA(cuFuncLoad, kernel);
  return kernel;
}

// The query needs no current context, and succeeds with zeros for memory that CUDA does not know.
inline PointerInfo query_pointer(Address memory) {
  int type = 0, managed = 0, ordinal = 0;
  std::array attributes{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  std::array<void*, 3> answers{&type, &managed, &ordinal};
  TUTTI_CUDA(cuPointerGetAttributes, attributes.size(), attributes.data(), answers.data(), memory);
  const bool owned = type == CU_MEMORYTYPE_DEVICE && managed == 0;
  return {type != 0, owned ? std::optional(ordinal) : std::nullopt};
}

// A default stream on a thread with no context belongs to device 0, as in the CUDA runtime.
inline CUcontext context_of(CUstream stream) {
  CUcontext context = nullptr;
  const CUresult result = api().cuStreamGetCtx(stream, &context);
  if (result == CUDA_ERROR_INVALID_CONTEXT) return primary_context(0);
  require(result, "cuStreamGetCtx");
  return context;
}

struct CaptureInfo {
  uint64_t id = 0;  // 0 if the stream is not being captured.
  CUgraph graph = nullptr;
  std::vector<CUgraphNode> tips;  // What the stream's next node will depend on.
};

inline CaptureInfo capture_of(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t id = 0;
  CUgraph graph = nullptr;
  const CUgraphNode* tips = nullptr;
  size_t count = 0;
  const CUresult result = api().cuStreamGetCaptureInfo(stream, &status, &id, &graph, &tips, &count);
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) {
    throw Failure(TUTTI_INVALID_ARGUMENT,
                  "stream is the default stream, which CUDA forbids while a blocking stream is "
                  "being captured");
  }
  require(result, "cuStreamGetCaptureInfo");
  if (status == CU_STREAM_CAPTURE_STATUS_INVALIDATED) {
    throw Failure(TUTTI_INVALID_ARGUMENT, "stream is in a capture that an earlier error has ended");
  }
  if (status == CU_STREAM_CAPTURE_STATUS_NONE) return {};
  return {id + 1, graph, {tips, tips + count}};
}

// `kept` is dropped once the graph and all its instances are destroyed and have ended. That happens
// on a thread of CUDA's, which must not call CUDA.
inline void keep_with(CUgraph graph, std::shared_ptr<void> kept) {
  using Kept = std::shared_ptr<void>;
  auto owned = std::make_unique<Kept>(std::move(kept));
  CUuserObject object = nullptr;
  TUTTI_CUDA(
      cuUserObjectCreate, &object, owned.get(), [](void* its) { delete static_cast<Kept*>(its); },
      1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  std::ignore = owned.release();
  TUTTI_CUDA(cuGraphRetainUserObject, graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
}

}  // namespace tutti::cuda
