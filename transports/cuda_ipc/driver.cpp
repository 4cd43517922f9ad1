// The module cuda_ipc: gpu.hpp in terms of CUDA's driver API. The module does not link the CUDA
// runtime, so it works beside any version that the program has.
#include <bit>
#include <map>
#include <mutex>

#include "transports/cuda_ipc/driver_api.hpp"

namespace tutti::cuda {
namespace {

CUstream handle_of(Stream stream) { return static_cast<CUstream>(stream); }

int attribute_of(CUdevice device, CUdevice_attribute attribute) {
  int value = 0;
  TUTTI_CUDA(cuDeviceGetAttribute, &value, attribute, device);
  return value;
}

class CudaGpu final : public Gpu {
 public:
  explicit CudaGpu(int ordinal) : context_(primary_context(ordinal)) {
    const ContextScope scope(context_);
    const CUdevice device = device_at(ordinal);
    CUuuid uuid{};
    TUTTI_CUDA(cuDeviceGetUuid, &uuid, device);
    identity_ = {ordinal, std::bit_cast<decltype(identity_.uuid)>(uuid),
                 attribute_of(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)};
    // Loading may wait for the device, so a launch that a peer waits for must not do it.
    CUmodule module = nullptr;
    TUTTI_CUDA(cuModuleLoadData, &module, tutti_fatbin);
    TUTTI_CUDA(cuModuleGetFunction, &kernel_, module, "tutti_kernel");
    TUTTI_CUDA(cuFuncLoad, kernel_);
    TUTTI_CUDA(cuStreamCreate, &own_stream_, CU_STREAM_NON_BLOCKING);
  }

  [[nodiscard]] const Identity& identity() const override { return identity_; }

  StreamInfo inspect(Stream stream) override {
    const ContextScope scope(context_);
    refuse_capture(handle_of(stream));
    if (context_of(handle_of(stream)) != context_) {
      throw Failure(TUTTI_INVALID_ARGUMENT,
                    fmt::format("stream is not one of CUDA device {}, in its primary context",
                                identity_.ordinal));
    }
    unsigned long long id = 0;
    TUTTI_CUDA(cuStreamGetId, handle_of(stream), &id);
    return {id, stream == nullptr || stream == CU_STREAM_LEGACY};
  }

  // A sticky error comes back from every later call that touches the device.
  void check() override {
    const ContextScope scope(context_);
    const CUresult result = cuStreamQuery(own_stream_);
    if (result != CUDA_ERROR_NOT_READY) require(result, "work on the device");
  }

  Address allocate(size_t bytes, size_t zeroed_bytes) override {
    const ContextScope scope(context_);
    CUdeviceptr memory = 0;
    TUTTI_CUDA(cuMemAlloc, &memory, bytes);
    TUTTI_CUDA(cuMemsetD8Async, memory, 0, zeroed_bytes, own_stream_);
    TUTTI_CUDA(cuStreamSynchronize, own_stream_);
    return memory;
  }

  void free(Address memory) override {
    const ContextScope scope(context_);
    cuMemFree(memory);
  }

  void* allocate_pinned(size_t bytes) override {
    const ContextScope scope(context_);
    void* memory = nullptr;
    TUTTI_CUDA(cuMemHostAlloc, &memory, bytes, CU_MEMHOSTALLOC_DEVICEMAP);
    return memory;
  }

  void free_pinned(void* memory) override {
    const ContextScope scope(context_);
    cuMemFreeHost(memory);
  }

  Address pin(void* memory, size_t bytes) override {
    const ContextScope scope(context_);
    CUdeviceptr address = 0;
    TUTTI_CUDA(cuMemHostRegister, memory, bytes, CU_MEMHOSTREGISTER_DEVICEMAP);
    TUTTI_CUDA(cuMemHostGetDevicePointer, &address, memory, 0);
    return address;
  }

  void unpin(void* memory) override {
    const ContextScope scope(context_);
    cuMemHostUnregister(memory);
  }

  std::optional<Export> export_memory(Address memory, size_t bytes) override {
    const ContextScope scope(context_);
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
    const ContextScope scope(context_);
    CUdeviceptr start = 0;
    TUTTI_CUDA(cuIpcOpenMemHandle, &start, std::bit_cast<CUipcMemHandle>(handle),
               CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    return start;
  }

  void close(Address start) override {
    const ContextScope scope(context_);
    cuIpcCloseMemHandle(start);
  }

  void reach(int ordinal) override {
    if (ordinal == identity_.ordinal) return;
    const ContextScope scope(context_);
    const CUresult result = cuCtxEnablePeerAccess(primary_context(ordinal), 0);
    if (result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) require(result, "cuCtxEnablePeerAccess");
  }

  void launch(Stream stream, const Launch& launch, uint32_t blocks) override {
    const ContextScope scope(context_);
    void* arguments[] = {const_cast<Launch*>(&launch)};
    TUTTI_CUDA(cuLaunchKernel, kernel_, blocks, 1, 1, block_threads, 1, 1, 0, handle_of(stream),
               arguments, nullptr);
  }

  void copy(Stream stream, Address to, Address from, size_t bytes) override {
    const ContextScope scope(context_);
    if (bytes > 0) TUTTI_CUDA(cuMemcpyAsync, to, from, bytes, handle_of(stream));
  }

  void write(Stream stream, Address word, uint32_t value) override {
    const ContextScope scope(context_);
    TUTTI_CUDA(cuStreamWriteValue32, handle_of(stream), word, value, CU_STREAM_WRITE_VALUE_DEFAULT);
  }

  void wait(Stream stream, Address word, uint32_t value) override {
    const ContextScope scope(context_);
    TUTTI_CUDA(cuStreamWaitValue32, handle_of(stream), word, value, CU_STREAM_WAIT_VALUE_GEQ);
  }

  void synchronize(Stream stream) override {
    const ContextScope scope(context_);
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
  PointerInfo locate(Address memory) override { return query_pointer(memory); }

  int device_of(Stream stream) override {
    const ContextScope scope(context_of(handle_of(stream)));
    CUdevice device = 0;
    TUTTI_CUDA(cuCtxGetDevice, &device);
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
    TUTTI_CUDA(cuDeviceGetCount, &count);
    std::vector<std::string> lines;
    for (int ordinal = 0; ordinal < count; ++ordinal) {
      const CUdevice device = device_at(ordinal);
      std::array<char, 256> name{};
      TUTTI_CUDA(cuDeviceGetName, name.data(), name.size() - 1, device);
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

// The driver is never destroyed, since the library's threads may outlive `main`.
Driver& start_driver() {
  TUTTI_CUDA(cuInit, 0);
  static Driver& driver = *new CudaDriver;
  return driver;
}

}  // namespace
}  // namespace tutti::cuda

const tutti::cuda::Entry tutti_cuda{.driver = tutti::cuda::start_driver};
