#include "fused/cuda/driver.hpp"

#include <fmt/core.h>

// The kernels for each architecture, as nvcc packed them.
asm(".section .rodata\n.balign 16\n.hidden tutti_passes\ntutti_passes:\n.incbin \"" TUTTI_FATBIN
    "\"\n.previous");
extern "C" [[gnu::visibility("hidden")]] const char tutti_passes[];

#define TUTTI_CUDA(function, ...) check(function(__VA_ARGS__), #function)

namespace tutti::fused::cuda {
namespace {

// Enough blocks to fill any GPU, and fewer than a grid may have.
constexpr uint32_t most_grid_rows = 4096;

void check(CUresult result, const char* function) {
  if (result == CUDA_SUCCESS) return;
  const char* text = nullptr;
  cuGetErrorString(result, &text);
  throw Error(TUTTI_SYSTEM_ERROR, fmt::format("{} gave CUDA error {}: {}", function, int(result),
                                              text != nullptr ? text : "unknown"));
}

void start_driver() try { TUTTI_CUDA(cuInit, 0); } catch (const Error& failure) {
  throw Error(TUTTI_UNSUPPORTED, fmt::format("CUDA memory needs a usable GPU: {}", failure.what()));
}

// It is never released, since memory and streams of the caller's may live in it.
CUcontext primary_context(int ordinal) {
  CUdevice device = 0;
  CUcontext context = nullptr;
  TUTTI_CUDA(cuDeviceGet, &device, ordinal);
  TUTTI_CUDA(cuDevicePrimaryCtxRetain, &context, device);
  return context;
}

// Null for managed and pinned memory, which any device can use.
CUcontext owner_of(const Named& buffer) {
  if (buffer.memory == nullptr) return nullptr;
  unsigned type = 0, managed = 0;
  int ordinal = 0;
  std::array questions{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                       CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  std::array<void*, 3> answers{&type, &managed, &ordinal};
  TUTTI_CUDA(cuPointerGetAttributes, questions.size(), questions.data(), answers.data(),
             reinterpret_cast<CUdeviceptr>(buffer.memory));
  if (type == 0)
    throw Error(TUTTI_INVALID_ARGUMENT, fmt::format("{} is not CUDA memory", buffer.name));
  return type == CU_MEMORYTYPE_DEVICE && managed == 0 ? primary_context(ordinal) : nullptr;
}

// A default stream on a thread with no context is device 0's, as it would be for the runtime.
CUcontext owner_of(CUstream stream) {
  CUcontext context = nullptr;
  const CUresult result = cuStreamGetCtx(stream, &context);
  if (result == CUDA_ERROR_INVALID_CONTEXT) return primary_context(0);
  check(result, "cuStreamGetCtx");
  return context;
}

CUfunction load_kernel(const char* name) {
  static CUlibrary library = [] {
    CUlibrary loaded = nullptr;
    TUTTI_CUDA(cuLibraryLoadData, &loaded, tutti_passes, nullptr, nullptr, 0, nullptr, nullptr, 0);
    return loaded;
  }();
  CUkernel kernel = nullptr;
  CUfunction function = nullptr;
  TUTTI_CUDA(cuLibraryGetKernel, &kernel, library, name);
  TUTTI_CUDA(cuKernelGetFunction, &function, kernel);
  return function;
}

}  // namespace

CUcontext context_for(std::initializer_list<Named> buffers, CUstream stream, CUcontext earlier) {
  start_driver();
  CUcontext context = earlier;
  const char* chosen_by = "the first call";
  const auto agree = [&](const char* name, CUcontext its) {
    if (context == nullptr) std::tie(context, chosen_by) = std::pair(its, name);
    if (its == nullptr || its == context) return;
    throw Error(
        TUTTI_INVALID_ARGUMENT,
        fmt::format("{} belongs to another CUDA device or context than {}", name, chosen_by));
  };
  for (const Named& buffer : buffers) agree(buffer.name, owner_of(buffer));
  if (context == nullptr) context = owner_of(stream);

  const Current current(context);
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  TUTTI_CUDA(cuStreamIsCapturing, stream, &capture);
  if (capture != CU_STREAM_CAPTURE_STATUS_NONE) {
    throw Error(TUTTI_UNSUPPORTED, "capture in a CUDA graph is not supported");
  }
  agree("stream", owner_of(stream));
  return context;
}

// If it fails, the next call says why.
Current::Current(CUcontext context) : pushed_(cuCtxPushCurrent(context) == CUDA_SUCCESS) {
  cuThreadExchangeStreamCaptureMode(&mode_);
}

Current::~Current() {
  cuThreadExchangeStreamCaptureMode(&mode_);
  CUcontext popped = nullptr;
  if (pushed_) cuCtxPopCurrent(&popped);
}

Memory::~Memory() {
  for (void* block : blocks_) {
    if (registered_) tutti_mem_deregister(block);
    cuMemFree(reinterpret_cast<CUdeviceptr>(block));
  }
}

void Memory::grow(size_t bytes) {
  bytes = std::max(bytes, 2 * size_);
  CUdeviceptr block = 0;
  TUTTI_CUDA(cuMemAlloc, &block, bytes);
  blocks_.push_back(reinterpret_cast<void*>(block));
  size_ = bytes;
  if (registered_) throw_if_failed(tutti_mem_register(blocks_.back(), bytes, TUTTI_MEMORY_CUDA));
}

Event::Event() {
  CUevent event = nullptr;
  TUTTI_CUDA(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
  event_.reset(event);
}

void Event::record(CUstream stream) { TUTTI_CUDA(cuEventRecord, event_.get(), stream); }

void Event::hold(CUstream stream) const {
  TUTTI_CUDA(cuStreamWaitEvent, stream, event_.get(), CU_EVENT_WAIT_DEFAULT);
}

Stream make_stream() {
  CUstream stream = nullptr;
  TUTTI_CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  return Stream(stream);
}

Kernels::Kernels() : copy_(load_kernel(Copy::kernel)), finish_(load_kernel(Finish::kernel)) {}

void Kernels::launch(CUfunction kernel, CUstream stream, uint32_t rows, uint32_t columns,
                     void* pass) {
  if (rows == 0 || columns == 0) return;
  const CUlaunchConfig grid{.gridDimX = (columns + pass_threads - 1) / pass_threads,
                            .gridDimY = std::min(rows, most_grid_rows),
                            .gridDimZ = 1,
                            .blockDimX = pass_threads,
                            .blockDimY = 1,
                            .blockDimZ = 1,
                            .hStream = stream};
  TUTTI_CUDA(cuLaunchKernelEx, &grid, kernel, &pass, nullptr);
}

}  // namespace tutti::fused::cuda
