// The module cuda_ipc: gpu.hpp in terms of CUDA's driver API. It does without the CUDA runtime, and
// so lives beside whichever one the program has.
#include <cuda.h>
#include <fmt/core.h>

#include <bit>
#include <map>
#include <mutex>

#include "transports/cuda_ipc/gpu.hpp"

// The kernel for each architecture, as nvcc packed it.
asm(".section .rodata\n.balign 16\n.hidden tutti_fatbin\ntutti_fatbin:\n.incbin \"" TUTTI_FATBIN
    "\"\n.previous");
extern "C" [[gnu::visibility("hidden")]] const char tutti_fatbin[];

#define TUTTI_CALL(function, ...) require(function(__VA_ARGS__), #function)

namespace tutti::cuda {
namespace {

void require(CUresult result, const char* function) {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  const char* text = nullptr;
  cuGetErrorName(result, &name);
  cuGetErrorString(result, &text);
  const bool absent = result == CUDA_ERROR_NO_DEVICE || result == CUDA_ERROR_STUB_LIBRARY ||
                      result == CUDA_ERROR_NO_BINARY_FOR_GPU || result == CUDA_ERROR_NOT_SUPPORTED;
  throw Failure(absent ? TUTTI_UNSUPPORTED : TUTTI_SYSTEM_ERROR,
                fmt::format("{} gave {} ({}): {}", function, name ? name : "an unknown CUDA error",
                            int(result), text ? text : "the driver has no text for it"));
}

CUstream handle_of(Stream stream) { return static_cast<CUstream>(stream); }

int attribute_of(CUdevice device, CUdevice_attribute attribute) {
  int value = 0;
  TUTTI_CALL(cuDeviceGetAttribute, &value, attribute, device);
  return value;
}

CUdevice device_at(int ordinal) {
  CUdevice device = 0;
  TUTTI_CALL(cuDeviceGet, &device, ordinal);
  return device;
}

// It is never released, since memory and streams of the caller's may live in it.
CUcontext primary_context(int ordinal) {
  CUcontext context = nullptr;
  TUTTI_CALL(cuDevicePrimaryCtxRetain, &context, device_at(ordinal));
  return context;
}

// Makes a context current for a while. If it cannot, the next call says why.
class Current {
 public:
  explicit Current(CUcontext context) : pushed_(cuCtxPushCurrent(context) == CUDA_SUCCESS) {}
  Current(const Current&) = delete;
  ~Current() {
    CUcontext popped = nullptr;
    if (pushed_) cuCtxPopCurrent(&popped);
  }

 private:
  bool pushed_;
};

// Lets this thread allocate and query while another one captures a graph.
class Relaxed : Current {
 public:
  explicit Relaxed(CUcontext context) : Current(context) {
    cuThreadExchangeStreamCaptureMode(&mode_);
  }
  ~Relaxed() { cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

class CudaGpu final : public Gpu {
 public:
  explicit CudaGpu(int ordinal) : context_(primary_context(ordinal)) {
    const Relaxed current(context_);
    const CUdevice device = device_at(ordinal);
    CUuuid uuid{};
    TUTTI_CALL(cuDeviceGetUuid, &uuid, device);
    identity_ = {ordinal, std::bit_cast<decltype(identity_.uuid)>(uuid),
                 attribute_of(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)};
    // Loading may wait for the device, so it must not be left to a launch that a peer waits for.
    CUmodule module = nullptr;
    TUTTI_CALL(cuModuleLoadData, &module, tutti_fatbin);
    TUTTI_CALL(cuModuleGetFunction, &kernel_, module, "tutti_kernel");
    TUTTI_CALL(cuFuncLoad, kernel_);
    TUTTI_CALL(cuStreamCreate, &own_stream_, CU_STREAM_NON_BLOCKING);
  }

  [[nodiscard]] const Identity& identity() const override { return identity_; }

  StreamFacts inspect(Stream stream) override {
    const Current current(context_);
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    const CUresult result = cuStreamIsCapturing(handle_of(stream), &capture);
    // The default stream gives that error while one that it would wait for is being captured.
    if (capture != CU_STREAM_CAPTURE_STATUS_NONE || result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) {
      throw Failure(TUTTI_UNSUPPORTED, "capture in a CUDA graph is not supported");
    }
    require(result, "cuStreamIsCapturing");
    CUcontext context = nullptr;
    TUTTI_CALL(cuStreamGetCtx, handle_of(stream), &context);
    if (context != context_) {
      throw Failure(TUTTI_INVALID_ARGUMENT,
                    fmt::format("stream is not one of CUDA device {}, in its primary context",
                                identity_.ordinal));
    }
    unsigned long long id = 0;
    TUTTI_CALL(cuStreamGetId, handle_of(stream), &id);
    return {id, stream == nullptr || stream == CU_STREAM_LEGACY};
  }

  // Such an error comes back from every later call that touches the device.
  void check() override {
    const Relaxed current(context_);
    const CUresult result = cuStreamQuery(own_stream_);
    if (result != CUDA_ERROR_NOT_READY) require(result, "work on the device");
  }

  Address allocate(size_t bytes, size_t zeroed_bytes) override {
    const Relaxed current(context_);
    CUdeviceptr memory = 0;
    TUTTI_CALL(cuMemAlloc, &memory, bytes);
    TUTTI_CALL(cuMemsetD8Async, memory, 0, zeroed_bytes, own_stream_);
    TUTTI_CALL(cuStreamSynchronize, own_stream_);
    return memory;
  }

  void free(Address memory) override {
    const Relaxed current(context_);
    cuMemFree(memory);
  }

  void* allocate_pinned(size_t bytes) override {
    const Relaxed current(context_);
    void* memory = nullptr;
    TUTTI_CALL(cuMemHostAlloc, &memory, bytes, CU_MEMHOSTALLOC_DEVICEMAP);
    return memory;
  }

  void free_pinned(void* memory) override {
    const Relaxed current(context_);
    cuMemFreeHost(memory);
  }

  Address pin(void* memory, size_t bytes) override {
    const Relaxed current(context_);
    CUdeviceptr address = 0;
    TUTTI_CALL(cuMemHostRegister, memory, bytes, CU_MEMHOSTREGISTER_DEVICEMAP);
    TUTTI_CALL(cuMemHostGetDevicePointer, &address, memory, 0);
    return address;
  }

  void unpin(void* memory) override {
    const Relaxed current(context_);
    cuMemHostUnregister(memory);
  }

  std::optional<Export> export_memory(Address memory, size_t bytes) override {
    const Relaxed current(context_);
    CUdeviceptr start = 0;
    size_t size = 0;
    CUipcMemHandle handle{};
    if (cuMemGetAddressRange(&start, &size, memory) != CUDA_SUCCESS ||
        bytes > start + size - memory || cuIpcGetMemHandle(&handle, start) != CUDA_SUCCESS) {
      return std::nullopt;
    }
    return Export{std::bit_cast<IpcHandle>(handle), memory - start};
  }

  Address open(const IpcHandle& handle) override {
    const Relaxed current(context_);
    CUdeviceptr start = 0;
    TUTTI_CALL(cuIpcOpenMemHandle, &start, std::bit_cast<CUipcMemHandle>(handle),
               CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    return start;
  }

  void close(Address start) override {
    const Relaxed current(context_);
    cuIpcCloseMemHandle(start);
  }

  void reach(int ordinal) override {
    if (ordinal == identity_.ordinal) return;
    const Relaxed current(context_);
    const CUresult result = cuCtxEnablePeerAccess(primary_context(ordinal), 0);
    if (result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) require(result, "cuCtxEnablePeerAccess");
  }

  void launch(Stream stream, const Launch& launch, uint32_t blocks) override {
    const Current current(context_);
    void* arguments[] = {const_cast<Launch*>(&launch)};
    TUTTI_CALL(cuLaunchKernel, kernel_, blocks, 1, 1, block_threads, 1, 1, 0, handle_of(stream),
               arguments, nullptr);
  }

  void copy(Stream stream, Address to, Address from, size_t bytes) override {
    const Current current(context_);
    if (bytes > 0) TUTTI_CALL(cuMemcpyAsync, to, from, bytes, handle_of(stream));
  }

  void write(Stream stream, Address word, uint32_t value) override {
    const Current current(context_);
    TUTTI_CALL(cuStreamWriteValue32, handle_of(stream), word, value, CU_STREAM_WRITE_VALUE_DEFAULT);
  }

  void wait(Stream stream, Address word, uint32_t value) override {
    const Current current(context_);
    TUTTI_CALL(cuStreamWaitValue32, handle_of(stream), word, value, CU_STREAM_WAIT_VALUE_GEQ);
  }

  void synchronize(Stream stream) override {
    const Relaxed current(context_);
    cuStreamSynchronize(handle_of(stream));
  }

 private:
  CUcontext context_;
  Identity identity_;
  CUfunction kernel_ = nullptr;
  CUstream own_stream_ = nullptr;
};

class CudaDriver final : public Driver {
 public:
  // This call needs no current context, and succeeds with zeros for memory that CUDA does not know.
  Whereabouts locate(Address memory) override {
    unsigned type = 0;
    unsigned managed = 0;
    int ordinal = 0;
    std::array attributes{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                          CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    std::array<void*, 3> answers{&type, &managed, &ordinal};
    TUTTI_CALL(cuPointerGetAttributes, attributes.size(), attributes.data(), answers.data(),
               memory);
    const bool owned = type == CU_MEMORYTYPE_DEVICE && managed == 0;
    return {type != 0, owned ? std::optional(ordinal) : std::nullopt};
  }

  // A thread with no context gets device 0, as it would from the runtime.
  int device_of(Stream stream) override {
    CUcontext context = nullptr;
    const CUresult result = cuStreamGetCtx(handle_of(stream), &context);
    if (result == CUDA_ERROR_INVALID_CONTEXT) return 0;
    require(result, "cuStreamGetCtx");
    const Current current(context);
    CUdevice device = 0;
    TUTTI_CALL(cuCtxGetDevice, &device);
    int ordinal = 0;
    while (device_at(ordinal) != device) ++ordinal;
    return ordinal;
  }

  Gpu& gpu(int ordinal) override {
    const std::lock_guard lock(mutex_);
    return gpus_.try_emplace(ordinal, ordinal).first->second;
  }

  std::vector<std::string> survey() override {
    int count = 0;
    TUTTI_CALL(cuDeviceGetCount, &count);
    std::vector<std::string> lines;
    for (int ordinal = 0; ordinal < count; ++ordinal) {
      const CUdevice device = device_at(ordinal);
      std::array<char, 256> name{};
      TUTTI_CALL(cuDeviceGetName, name.data(), name.size() - 1, device);
      lines.push_back(
          fmt::format("device {}: {}, sm_{}{}", ordinal, name.data(),
                      attribute_of(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                      attribute_of(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)));
    }
    return lines;
  }

 private:
  std::mutex mutex_;
  std::map<int, CudaGpu> gpus_;
};

// It is never destroyed, since the library's threads may outlive `main`.
Driver& start_driver() {
  TUTTI_CALL(cuInit, 0);
  static Driver& driver = *new CudaDriver;
  return driver;
}

}  // namespace
}  // namespace tutti::cuda

const tutti::cuda::Entry tutti_cuda{.driver = tutti::cuda::start_driver};
