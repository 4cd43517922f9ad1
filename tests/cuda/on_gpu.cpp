#include "tests/cuda/on_gpu.hpp"

#include <atomic>

#include "tests/support/dice.hpp"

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

Graph::Graph(CUstream stream, const std::function<void()>& body) {
  CUgraph graph = nullptr;
  RANK_CUDA(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
  body();
  RANK_CUDA(cuStreamEndCapture(stream, &graph));
  RANK_CUDA(cuGraphInstantiate(&instance_, graph, 0));
  RANK_CUDA(cuGraphDestroy(graph));
}

GpuTrial::GpuTrial(OnGpu& gpu, tutti_comm* comm, const Call& call, const Placement& placement)
    : gpu_(gpu), trial_(comm, call, placement) {
  for (const Buffer& buffer : trial_.buffers()) {
    copies_.push_back(gpu.upload(buffer.with_guards()));
    originals_.emplace_back(buffer.with_guards().begin(), buffer.with_guards().end());
  }
}

void GpuTrial::restore() const {
  for (size_t index = 0; index < copies_.size(); ++index) {
    if (originals_[index].empty()) continue;
    RANK_CUDA(cuMemcpyHtoDAsync(reinterpret_cast<CUdeviceptr>(copies_[index]),
                                originals_[index].data(), originals_[index].size(), gpu_.stream));
  }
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

void check_with_replays(const Rank& me, OnGpu& gpu, tutti_comm* comm,
                        const std::vector<Call>& calls) {
  gpu.reuse_pool();
  std::vector<GpuTrial> trials;
  for (const Call& call : calls) {
    trials.emplace_back(gpu, comm, call, Placement{.in_place = (call.seed + me.rank) % 3 == 0});
  }
  const auto post = [&] {
    for (const GpuTrial& trial : trials) RANK_OK(trial.post());
  };
  const auto verify = [&] {
    gpu.synchronize();
    RANK_OK(tutti_comm_status(comm));
    for (const GpuTrial& trial : trials) trial.verify(), trial.restore();
  };
  post();
  verify();
  const Graph graph(gpu.stream, post);
  for (int replay = 0; replay < 2; ++replay) {
    graph.launch(gpu.stream);
    verify();
  }
}

std::vector<Call> every_operation(uint64_t seed, int size, size_t most_bytes) {
  Dice dice(seed);
  std::vector<Call> calls;
  for (const Operation operation : all_operations) {
    Call call{.operation = operation, .root = int(dice.below(size)), .seed = dice.below(1 << 20)};
    do {
      call.dtype = all_dtypes[dice.below(all_dtypes.size())];
      call.op = dice.one_in(2) ? all_ops[dice.below(all_ops.size())]
                               : dice.pick<tutti_op>({TUTTI_SUM, TUTTI_AVG});
    } while (!has_meaning(call.dtype, call.op));
    call.count = dice.below(dice.one_in(3) ? 40 : most_bytes / element_size(call.dtype));
    calls.push_back(call);
  }
  return calls;
}

}  // namespace tutti::testing
