#include "tests/cuda/on_gpu.hpp"

#include <atomic>

namespace tutti::testing {

void check_cuda(const CheckSite& site, CUresult result) {
  if (result != CUDA_SUCCESS) fail_rank(site, fmt::format("CUDA error {}", int(result)));
}

bool has_stand_in() {
  const bool found = STAND_IN(fail) != nullptr;
  if (!found) fmt::print("skipped: only the stand-in for CUDA can show this\n");
  return found;
}

OnGpu::OnGpu(int device, size_t pool_bytes) {
  int count = 0;
  CUdevice handle = 0;
  CUdeviceptr start = 0;
  RANK_CUDA(cuInit(0));
  RANK_CUDA(cuDeviceGetCount(&count));
  RANK_CUDA(cuDeviceGet(&handle, device % count));
  RANK_CUDA(cuDevicePrimaryCtxRetain(&context, handle));
  RANK_CUDA(cuCtxSetCurrent(context));
  RANK_CUDA(cuMemAlloc(&start, pool_bytes));
  pool = {reinterpret_cast<std::byte*>(start), pool_bytes};
  stream = new_stream();
}

CUstream OnGpu::new_stream() const {
  CUstream made = nullptr;
  RANK_CUDA(cuStreamCreate(&made, CU_STREAM_NON_BLOCKING));
  return made;
}

std::byte* OnGpu::upload(std::span<const std::byte> bytes) {
  if (bytes.empty()) return nullptr;
  const size_t offset = (used_ + 255) / 256 * 256 + reinterpret_cast<uintptr_t>(bytes.data()) % 16;
  used_ = offset + bytes.size();
  RANK_CHECK(used_ <= pool.size());
  std::byte* copy = pool.data() + offset;
  RANK_CUDA(
      cuMemcpyHtoDAsync(reinterpret_cast<CUdeviceptr>(copy), bytes.data(), bytes.size(), stream));
  return copy;
}

// The wait comes before the copy, because a copy that waits inside the driver may block other
// threads' CUDA calls.
void OnGpu::download(std::span<std::byte> bytes, const void* from) const {
  synchronize();
  if (bytes.empty()) return;
  RANK_CUDA(
      cuMemcpyDtoHAsync(bytes.data(), reinterpret_cast<CUdeviceptr>(from), bytes.size(), stream));
  synchronize();
}

Gate::Gate(CUstream stream) {
  RANK_CUDA(
      cuMemHostAlloc(reinterpret_cast<void**>(&word_), sizeof *word_, CU_MEMHOSTALLOC_DEVICEMAP));
  *word_ = 0;
  RANK_CUDA(cuStreamWaitValue32(stream, reinterpret_cast<CUdeviceptr>(word_), 1,
                                CU_STREAM_WAIT_VALUE_GEQ));
}

void Gate::open() const { std::atomic_ref(*word_).store(1); }

GpuTrial::GpuTrial(OnGpu& gpu, tutti_comm* comm, const Call& call, const Placement& placement)
    : gpu_(gpu), trial_(comm, call, placement) {
  for (const Buffer& buffer : trial_.buffers()) copies_.push_back(gpu.upload(buffer.with_guards()));
}

tutti_status GpuTrial::post(tutti_work** work, const tutti_options& options) const {
  return trial_.post(work, options, [&](void* block) -> void* {
    for (size_t index = 0; index < copies_.size() && block != nullptr; ++index) {
      const std::span host = trial_.buffers()[index].with_guards();
      const uintptr_t offset =
          reinterpret_cast<uintptr_t>(block) - reinterpret_cast<uintptr_t>(host.data());
      if (offset < host.size()) return copies_[index] + offset;
    }
    return nullptr;
  });
}

const Trial& GpuTrial::fetch() const {
  gpu_.synchronize();
  for (size_t index = 0; index < copies_.size(); ++index) {
    gpu_.download(trial_.buffers()[index].with_guards(), copies_[index]);
  }
  return trial_;
}

void check(const Rank& me, OnGpu& gpu, const Call& call, const Placement& placement) {
  me.note(describe(call, placement));
  gpu.reuse_pool();
  const GpuTrial trial(gpu, me.comm, call, placement);
  RANK_OK(trial.post());
  gpu.synchronize();
  RANK_OK(tutti_comm_status(me.comm));
  trial.verify();
}

}  // namespace tutti::testing
