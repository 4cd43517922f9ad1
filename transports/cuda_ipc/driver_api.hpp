// The uses of CUDA's driver API that the modules cuda_ipc and libtutti_fused_cuda have in common.
#pragma once

#include <cuda.h>
#include <fmt/core.h>

#include "transports/cuda_ipc/gpu.hpp"

// The module's kernels. tutti_cuda_module in CMakeLists.txt defines TUTTI_FATBIN for one source.
extern "C" [[gnu::visibility("hidden")]] const char tutti_fatbin[];
#ifdef TUTTI_FATBIN
asm(".section .rodata\n.balign 16\n.hidden tutti_fatbin\ntutti_fatbin:\n.incbin \"" TUTTI_FATBIN
    "\"\n.previous");
#endif

#define TUTTI_CUDA(function, ...) ::tutti::cuda::require(function(__VA_ARGS__), #function)

namespace tutti::cuda {

inline void require(CUresult result, const char* function) {
  if (result == CUDA_SUCCESS) return;
  const char *name = nullptr, *text = nullptr;
  cuGetErrorName(result, &name);
  cuGetErrorString(result, &text);
  const bool absent = result == CUDA_ERROR_NO_DEVICE || result == CUDA_ERROR_STUB_LIBRARY ||
                      result == CUDA_ERROR_NO_BINARY_FOR_GPU || result == CUDA_ERROR_NOT_SUPPORTED;
  throw Failure(absent ? TUTTI_UNSUPPORTED : TUTTI_SYSTEM_ERROR,
                fmt::format("{} gave {} ({}): {}", function, name ? name : "an unknown CUDA error",
                            int(result), text ? text : "the driver has no text for it"));
}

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
  explicit ContextScope(CUcontext context) : pushed_(cuCtxPushCurrent(context) == CUDA_SUCCESS) {
    cuThreadExchangeStreamCaptureMode(&mode_);
  }
  ContextScope(const ContextScope&) = delete;
  ~ContextScope() {
    cuThreadExchangeStreamCaptureMode(&mode_);
    if (CUcontext popped = nullptr; pushed_) cuCtxPopCurrent(&popped);
  }

 private:
  bool pushed_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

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
  const CUresult result = cuStreamGetCtx(stream, &context);
  if (result == CUDA_ERROR_INVALID_CONTEXT) return primary_context(0);
  require(result, "cuStreamGetCtx");
  return context;
}

inline void refuse_capture(CUstream stream) {
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = cuStreamIsCapturing(stream, &capture);
  // The legacy stream gives this error while a blocking stream of its context is being captured.
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || capture != CU_STREAM_CAPTURE_STATUS_NONE) {
    throw Failure(TUTTI_UNSUPPORTED, "capture in a CUDA graph is not supported");
  }
  require(result, "cuStreamIsCapturing");
}

}  // namespace tutti::cuda
