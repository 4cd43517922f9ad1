// The GPU yardstick on NCCL. Its settings are changed only so that ranks can share a GPU.
#include <nccl.h>

#include <algorithm>
#include <string>

#include "library.hpp"

namespace yardstick {
namespace {

void require(ncclResult_t result) {
  if (result == ncclSuccess) return;
  fail((std::string(ncclGetErrorString(result)) + ": " + ncclGetLastError(nullptr)).c_str());
}

// All ranks' blocks must be resident together, and NCCL may have as many as that allows. It
// connects at the start, since connecting may wait for a kernel that spins.
void let_ranks_share(const Job& job) {
  constexpr int most_channels = 64;
  const int blocks = std::min(most_channels, job.multiprocessors / job.ranks_on_gpu);
  setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 0);
  setenv("NCCL_MAX_CTAS", std::to_string(blocks).c_str(), 0);
  setenv("NCCL_RUNTIME_CONNECT", "0", 0);
}

class Nccl final : public Library {
 public:
  explicit Nccl(const Job& job) : job_(job) {
    int version = 0;
    require(ncclGetVersion(&version));
    std::printf("version %d\n", version);
    if (job.ranks_on_gpu > 1) {
      if (version < NCCL_VERSION(2, 30, 0)) fail("ranks can share a GPU only from NCCL 2.30");
      let_ranks_share(job);
    }
    require(ncclGetUniqueId(&id_));
  }

  void join(int rank) override { require(ncclCommInitRank(&comms_[rank], job_.size, id_, rank)); }

  void allreduce(int rank, size_t count) override {
    const Rank& own = job_.ranks[rank];
    require(ncclAllReduce(own.in, own.out, count, ncclFloat, ncclSum, comms_[rank], own.stream));
  }

 private:
  const Job& job_;
  ncclUniqueId id_{};
  std::array<ncclComm_t, max_ranks> comms_{};
};

}  // namespace

std::unique_ptr<Library> make_library(const Job& job) { return std::make_unique<Nccl>(job); }

}  // namespace yardstick
