#include "tests/chaos/gpu.hpp"

#ifdef TUTTI_HAS_STAND_IN
#include "tests/cuda/on_gpu.hpp"
#endif

namespace tutti::testing::chaos {

#ifdef TUTTI_HAS_STAND_IN

namespace {

class DriverGpu final : public Gpu {
 public:
  // The stand-in gives pages only to the part that is used.
  explicit DriverGpu(int device) : copier_(device, 512 << 20), stream_(copier_.new_stream()) {}

  [[nodiscard]] void* stream() const override { return stream_; }
  [[nodiscard]] void* new_stream() const override { return copier_.new_stream(); }
  void synchronize() const override { RANK_CUDA(cuStreamSynchronize(stream_)); }

  tutti_status replay(const std::function<tutti_status()>& post) const override {
    CUgraph graph = nullptr;
    CUgraphExec instance = nullptr;
    RANK_CUDA(cuStreamBeginCapture(stream_, CU_STREAM_CAPTURE_MODE_GLOBAL));
    const tutti_status status = post();
    RANK_CUDA(cuStreamEndCapture(stream_, &graph));
    if (status == TUTTI_OK) {
      RANK_CUDA(cuGraphInstantiate(&instance, graph, 0));
      RANK_CUDA(cuGraphLaunch(instance, stream_));
      RANK_CUDA(cuGraphExecDestroy(instance));
    }
    RANK_CUDA(cuGraphDestroy(graph));
    return status;
  }

  std::byte* upload(std::span<const std::byte> bytes) override {
    std::byte* const copy = copier_.upload(bytes);
    copier_.synchronize();
    return copy;
  }
  void download(std::span<std::byte> bytes, const std::byte* from) const override {
    copier_.download(bytes, from);
  }

 private:
  OnGpu copier_;
  CUstream stream_;
};

}  // namespace

bool Gpu::is_built() { return true; }
std::unique_ptr<Gpu> Gpu::open(int device) { return std::make_unique<DriverGpu>(device); }

#else

bool Gpu::is_built() { return false; }
std::unique_ptr<Gpu> Gpu::open(int /*device*/) { return nullptr; }

#endif

Mirror::Mirror(Gpu* gpu, std::vector<Buffer> buffers) : gpu_(gpu) {
  if (gpu == nullptr) return;
  buffers_ = std::move(buffers);
  for (const Buffer& buffer : buffers_) copies_.push_back(gpu->upload(buffer.with_guards()));
}

void* Mirror::relocate(void* address) const {
  for (size_t index = 0; index < copies_.size(); ++index) {
    const std::span host = buffers_[index].with_guards();
    const uintptr_t offset =
        reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(host.data());
    if (offset < host.size()) return copies_[index] + offset;
  }
  return address;
}

void Mirror::fetch() const {
  for (size_t index = 0; index < copies_.size(); ++index) {
    gpu_->download(buffers_[index].with_guards(), copies_[index]);
  }
}

}  // namespace tutti::testing::chaos
