#include "fused/cuda/driver.hpp"

#include <map>

namespace tutti::fused::cuda {
namespace {

// Enough blocks to fill any GPU, and fewer than a grid may have.
constexpr uint32_t max_grid_rows = 4096;

void start_driver() try { TUTTI_CUDA(cuInit, 0); } catch (const Failure& failure) {
  throw Error(TUTTI_UNSUPPORTED, fmt::format("CUDA memory needs a usable GPU: {}", failure.what()));
}

// Returns null for managed and pinned memory, which any device can use.
CUcontext owner_of(const NamedBuffer& buffer) {
  if (buffer.memory == nullptr) return nullptr;
  const auto [known, owner] =
      tutti::cuda::query_pointer(reinterpret_cast<CUdeviceptr>(buffer.memory));
  if (!known)
    throw Error(TUTTI_INVALID_ARGUMENT, fmt::format("{} is not CUDA memory", buffer.name));
  return owner ? tutti::cuda::primary_context(*owner) : nullptr;
}

}  // namespace

CUcontext context_for(std::initializer_list<NamedBuffer> buffers, CUstream stream,
                      CUcontext earlier) {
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
  for (const NamedBuffer& buffer : buffers) agree(buffer.name, owner_of(buffer));
  if (context == nullptr) context = tutti::cuda::context_of(stream);

  const ContextScope scope(context);
  std::ignore = tutti::cuda::capture_of(stream);
  agree("stream", tutti::cuda::context_of(stream));
  return context;
}

Memory::~Memory() {
  for (void* block : blocks_) tutti::cuda::api().cuMemFree(reinterpret_cast<CUdeviceptr>(block));
}

void Memory::grow(size_t bytes) {
  bytes = std::max(bytes, 2 * size_);
  CUdeviceptr block = 0;
  TUTTI_CUDA(cuMemAlloc, &block, bytes);
  blocks_.push_back(reinterpret_cast<void*>(block));
  size_ = bytes;
}

OwnStream::OwnStream() { TUTTI_CUDA(cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING); }

OwnStream::~OwnStream() { tutti::cuda::api().cuStreamDestroy(stream_); }

bool OwnStream::is_in_capture() const {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  TUTTI_CUDA(cuStreamGetCaptureInfo, stream_, &status, nullptr, nullptr, nullptr, nullptr);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

// The modules are never unloaded, since a graph may name their kernels.
const Kernels& Kernels::of(CUcontext context) {
  static std::mutex mutex;
  static auto& all = *new std::map<CUcontext, Kernels>;
  std::unique_lock lock(mutex);
  Kernels& kernels = all[context];
  lock.unlock();
  std::call_once(kernels.is_loaded_, [&] {
    CUmodule module = nullptr;
    TUTTI_CUDA(cuModuleLoadData, &module, tutti_fatbin);
    kernels.copy_ = tutti::cuda::load_kernel(module, Copy::kernel);
    kernels.finish_ = tutti::cuda::load_kernel(module, Finish::kernel);
  });
  return kernels;
}

void Kernels::launch(CUfunction kernel, CUstream stream, uint32_t rows, uint32_t columns,
                     void* pass) {
  if (rows == 0 || columns == 0) return;
  TUTTI_CUDA(cuLaunchKernel, kernel, (columns + pass_threads - 1) / pass_threads,
             std::min(rows, max_grid_rows), 1, pass_threads, 1, 1, 0, stream, &pass, nullptr);
}

}  // namespace tutti::fused::cuda
