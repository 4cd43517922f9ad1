// Picks the algorithm for a call on CUDA memory, and works out what the kernel is given for it. The
// result follows from the call and the topology alone, so a launch can be replayed.
#pragma once

#include "lib/gpu/topology.hpp"
#include "lib/host/plan_cache.hpp"

namespace tutti::device {

// On one host, a call whose algorithm is not forced keeps the reproducible order, which costs
// nothing between GPUs that map each other.
Query query_on_gpus(Query query, bool spans_hosts);

// What the planner is asked for a call.
Query query_on_gpus(const Call& call, const Topology& topology, const Settings& settings);

// `blocks` gets an uneven call's blocks.
cuda::Arguments arguments_of(const Operation& operation, int rank, int size,
                             std::vector<cuda::UnevenBlock>& blocks);

struct PreparedProgram {
  cuda::Schedule schedule;
  std::span<const std::byte> program;  // It lasts as long as its Programs.
  uint32_t channels = 1;               // That have tiles.
  uint64_t waits = 0;                  // At most this many groups run on each of them.
};

// Any thread may call.
class Programs {
 public:
  Programs(Topology agreed, const Settings& settings);

  PreparedProgram prepare(const Operation& operation);

  const Topology topology;

 private:
  struct Lowered {
    Shape shape;
    bool lends_input_in_place;
    std::vector<uint64_t> words;
  };

  struct Choice {
    Call call;
    const Lowered* lowered = nullptr;
    uint32_t partial_size = 0;
  };

  Choice choose(const Call& call);

  const Settings& settings_;
  const Planner planner_;
  std::mutex mutex_;
  std::map<std::pair<const Algorithm*, int>, Lowered> lowered_;  // By algorithm and root.
  std::array<Choice, 256> choices_{};                            // By the call's hash.
};

}  // namespace tutti::device
