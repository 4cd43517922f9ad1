// The module cuda_ipc: gpu.hpp in terms of CUDA's driver API. The module does not link the CUDA
// runtime, so it works beside any version that the program has.
#include <bit>
#include <map>
#include <mutex>

#include "transports/cuda_ipc/capture.hpp"

namespace tutti::cuda {
namespace {

int attribute_of(CUdevice device, CUdevice_attribute attribute) {
  int value = 0;
  TUTTI_CUDA(cuDeviceGetAttribute, &value, attribute, device);
  return value;
}

bool suits_gpudirect(CUdevice device) {
  return attribute_of(device, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0 &&
         attribute_of(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) >=
             CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
}

class CudaGpu final : public Gpu {
 public:
  explicit CudaGpu(int ordinal) : context_(primary_context(ordinal)) {
    const ContextScope scope(context_);
    const CUdevice device = device_at(ordinal);
    CUmodule module = nullptr;
    TUTTI_CUDA(cuModuleLoadData, &module, tutti_fatbin);
    collective_ = load_kernel(module, "tutti_collective");
    transfers_ = load_kernel(module, "tutti_transfers");
    probe_ = load_kernel(module, "tutti_try_mapping");
    TUTTI_CUDA(cuStreamCreate, &own_stream_, CU_STREAM_NON_BLOCKING);

    CUuuid uuid{};
    int each = 0;
    TUTTI_CUDA(cuDeviceGetUuid, &uuid, device);
    TUTTI_CUDA(cuOccupancyMaxActiveBlocksPerMultiprocessor, &each, collective_, block_threads, 0);
    identity_ = {ordinal, std::bit_cast<decltype(identity_.uuid)>(uuid),
                 each * attribute_of(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
                 suits_gpudirect(device)};
  }

  [[nodiscard]] const Identity& identity() const override { return identity_; }

  StreamInfo inspect(Stream stream) override {
    const ContextScope scope(context_);
    const uint64_t capture = capture_of(handle_of(stream)).id;
    if (context_of(handle_of(stream)) != context_) {
      throw Failure(TUTTI_INVALID_ARGUMENT,
                    fmt::format("stream is not one of CUDA device {}, in its primary context",
                                identity_.ordinal));
    }
    // The other queries would end a capture.
    if (capture != 0) return {reinterpret_cast<uintptr_t>(stream), capture};
    unsigned long long id = 0;
    unsigned flags = 0;
    TUTTI_CUDA(cuStreamGetId, handle_of(stream), &id);
    TUTTI_CUDA(cuStreamGetFlags, handle_of(stream), &flags);
    return {id, 0, stream == nullptr || stream == CU_STREAM_LEGACY,
            (flags & CU_STREAM_NON_BLOCKING) == 0};
  }

  // A sticky error comes back from every later call that touches the device.
  void check() override {
    const ContextScope scope(context_);
    const CUresult result = api().cuStreamQuery(own_stream_);
    if (result != CUDA_ERROR_NOT_READY) require(result, "work on the device");
  }

  Address allocate_shared(size_t bytes) override {
    const ContextScope scope(context_);
    CUdeviceptr memory = 0;
    TUTTI_CUDA(cuMemAlloc, &memory, bytes);
    return memory;
  }

  void free_shared(Address memory) override {
    const ContextScope scope(context_);
    api().cuMemFree(memory);
  }

  Address allocate(size_t bytes) override {
    const ContextScope scope(context_);
    CUdeviceptr memory = 0;
    TUTTI_CUDA(cuMemAllocFromPoolAsync, &memory, bytes, memory_pool(), own_stream_);
    TUTTI_CUDA(cuStreamSynchronize, own_stream_);
    return memory;
  }

  // The pool gives its memory back to the system when a stream is synchronized.
  void free(Address memory) override {
    const ContextScope scope(context_);
    api().cuMemFreeAsync(memory, own_stream_);
    api().cuStreamSynchronize(own_stream_);
  }

  void* allocate_pinned(size_t bytes) override {
    const ContextScope scope(context_);
    void* memory = nullptr;
    TUTTI_CUDA(cuMemHostAlloc, &memory, bytes,
               CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_PORTABLE);
    return memory;
  }

  void free_pinned(void* memory) override {
    const ContextScope scope(context_);
    api().cuMemFreeHost(memory);
  }

  void initialize(Address memory, size_t bytes, Address stamp, uint32_t value) override {
    const ContextScope scope(context_);
    TUTTI_CUDA(cuMemsetD32Async, memory, 0, bytes / sizeof value, own_stream_);
    TUTTI_CUDA(cuMemsetD32Async, stamp, value, 2, own_stream_);
    TUTTI_CUDA(cuStreamSynchronize, own_stream_);
  }

  IpcHandle export_memory(Address start) override {
    const ContextScope scope(context_);
    CUipcMemHandle handle{};
    TUTTI_CUDA(cuIpcGetMemHandle, &handle, start);
    return std::bit_cast<IpcHandle>(handle);
  }

  int export_dma_buf(Address start, size_t bytes) override {
    const ContextScope scope(context_);
    int descriptor = -1;
    TUTTI_CUDA(cuMemGetHandleForAddressRange, &descriptor, start, bytes,
               CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
    return descriptor;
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
    api().cuIpcCloseMemHandle(start);
  }

  void reach(Gpu& owner) override {
    if (&owner == this) return;
    const ContextScope scope(context_);
    const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, identity_.ordinal},
                                 CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    TUTTI_CUDA(cuMemPoolSetAccess, static_cast<CudaGpu&>(owner).memory_pool(), &access, 1);
  }

  void probe(const ProbeLaunch& launch) override {
    run(probe_, own_stream_, &launch, 1, 1);
    const ContextScope scope(context_);
    TUTTI_CUDA(cuStreamSynchronize, own_stream_);
  }

  void launch(Stream stream, const Launch& launch, uint32_t blocks) override {
    run(collective_, stream, &launch, blocks, block_threads);
  }

  void launch(Stream stream, const TransferLaunch& launch, uint32_t blocks) override {
    run(transfers_, stream, &launch, blocks, block_threads);
  }

  void copy(Stream stream, Address to, Address from, size_t bytes) override {
    const ContextScope scope(context_);
    if (bytes > 0) TUTTI_CUDA(cuMemcpyAsync, to, from, bytes, handle_of(stream));
  }

  void set(Stream stream, Address word) override {
    const ContextScope scope(context_);
    TUTTI_CUDA(cuStreamWriteValue32, handle_of(stream), word, 1, CU_STREAM_WRITE_VALUE_DEFAULT);
  }

  void wait_until_set(Stream stream, Address word) override {
    const ContextScope scope(context_);
    TUTTI_CUDA(cuStreamWaitValue32, handle_of(stream), word, 1, CU_STREAM_WAIT_VALUE_GEQ);
  }

  void synchronize(Stream stream) override {
    const ContextScope scope(context_);
    api().cuStreamSynchronize(handle_of(stream));
  }

  std::unique_ptr<Event> make_event() override { return std::make_unique<CudaEvent>(context_); }

  std::unique_ptr<Capture> join_capture(Stream stream, std::shared_ptr<void> kept) override {
    return std::make_unique<CudaCapture>(context_, stream, std::move(kept));
  }

 private:
  void run(CUfunction kernel, Stream stream, const void* argument, uint32_t blocks, int threads) {
    const ContextScope scope(context_);
    void* arguments[] = {const_cast<void*>(argument)};
    TUTTI_CUDA(cuLaunchKernel, kernel, blocks, 1, 1, threads, 1, 1, 0, handle_of(stream), arguments,
               nullptr);
  }

  // The device's default pool is the program's, whose settings tutti must not change.
  CUmemoryPool memory_pool() {
    const std::lock_guard lock(mutex_);
    const CUmemPoolProps properties{.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                    .location = {CU_MEM_LOCATION_TYPE_DEVICE, identity_.ordinal}};
    if (memory_pool_ == nullptr) TUTTI_CUDA(cuMemPoolCreate, &memory_pool_, &properties);
    return memory_pool_;
  }

  CUcontext context_;
  Identity identity_;
  CUfunction collective_ = nullptr;
  CUfunction transfers_ = nullptr;
  CUfunction probe_ = nullptr;
  CUstream own_stream_ = nullptr;
  std::mutex mutex_;
  CUmemoryPool memory_pool_ = nullptr;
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
