#include "fused/cuda/driver.hpp"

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

CUfunction load_kernel(const char* name) {
  static CUlibrary library = [] {
    CUlibrary loaded = nullptr;
    TUTTI_CUDA(cuLibraryLoadData, &loaded, tutti_fatbin, nullptr, nullptr, 0, nullptr, nullptr, 0);
    return loaded;
  }();
  CUkernel kernel = nullptr;
  CUfunction function = nullptr;
  TUTTI_CUDA(cuLibraryGetKernel, &kernel, library, name);
  TUTTI_CUDA(cuKernelGetFunction, &function, kernel);
  return function;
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

  agree("stream", tutti::cuda::context_of(stream));
  return context;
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

void Event::block(CUstream stream) const {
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
                            .gridDimY = std::min(rows, max_grid_rows),
                            .gridDimZ = 1,
                            .blockDimX = pass_threads,
                            .blockDimY = 1,
                            .blockDimZ = 1,
                            .hStream = stream};
  TUTTI_CUDA(cuLaunchKernelEx, &grid, kernel, &pass, nullptr);
}

}  // namespace tutti::fused::cuda
