// The GPU yardstick on the bare kernels, which show what the hardware allows.
#include <algorithm>

#include "bare_kernels.hpp"

namespace yardstick {
namespace {

template <int Ranks>
void launch(const Peers& peers, int rank, size_t count, cudaStream_t stream) {
  const auto blocks = [](size_t items) {
    return std::clamp<size_t>((items + threads - 1) / threads, 1, max_blocks / Ranks);
  };
  // clang-format off
  if (count <= small_floats) {
    one_shot<Ranks><<<blocks(count), threads, 0, stream>>>(peers, rank, count);
  } else {
    two_shot<Ranks><<<blocks(count / 4 / Ranks), threads, 0, stream>>>(peers, rank, count);
  }
  // clang-format on
}

class Bare final : public Library {
 public:
  explicit Bare(const Job& job) : job_(job) {
    if (max_blocks / job.size * job.ranks_on_gpu > 2 * job.multiprocessors)
      fail("the bare kernel needs a larger GPU");
  }

  void join(int rank) override {
    const Rank& own = job_.ranks[rank];
    for (int peer = 0; peer < job_.size; ++peer) {
      if (job_.ranks[peer].context == own.context) continue;
      const CUresult result = cuCtxEnablePeerAccess(job_.ranks[peer].context, 0);
      if (result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) check(result);
    }
    CUdeviceptr box = 0;
    check(cuMemAlloc(&box, sizeof(Mailbox)));
    peers_.box[rank] = reinterpret_cast<Mailbox*>(box);
    peers_.in[rank] = own.in;
    peers_.out[rank] = own.out;
  }

  // Each block counts its own calls, and another size has other blocks.
  void prepare(int rank, size_t count) override {
    if (count > small_floats && count % (4 * job_.size) != 0)
      fail("a size above 64 KiB must be a multiple of 16 x RANKS");
    check(cuMemsetD8Async(reinterpret_cast<CUdeviceptr>(peers_.box[rank]), 0, sizeof(Mailbox),
                          job_.ranks[rank].stream));
  }

  void allreduce(int rank, size_t count) override {
    const auto for_size = job_.size == 2 ? launch<2> : job_.size == 4 ? launch<4> : launch<8>;
    for_size(peers_, rank, count, job_.ranks[rank].stream);
  }

  void check_status(int /*rank*/) override {
    const cudaError_t error = cudaGetLastError();
    if (error != cudaSuccess) fail(cudaGetErrorString(error));
  }

 private:
  const Job& job_;
  Peers peers_{};
};

}  // namespace

std::unique_ptr<Library> make_library(const Job& job) { return std::make_unique<Bare>(job); }

}  // namespace yardstick
