// The plans and prepared calls that an executor has worked out so far.
#pragma once

#include "algorithms/planner.hpp"
#include "lib/host/prepared_call.hpp"
#include "lib/settings/settings.hpp"

namespace tutti {

// The ranks that take part in an executor's calls.
struct Participants {
  Cluster cluster;         // It describes only `ranks`.
  std::vector<int> ranks;  // In ascending order.
  int own_rank;
  int size;  // Of the communicator, with its lost ranks.
};

// A pairwise call gives 0, since no rank knows the others' sizes.
size_t larger_buffer_bytes(const Call& call, size_t ranks);

Query query_for(const Call& call, size_t ranks, const Settings& settings, bool wide_partials);
// The plan of `own_rank` among `ranks`, with ranks and blocks numbered among all `size`.
Plan plan_among(const Planner& planner, const Algorithm& algorithm, const Call& call,
                std::span<const int> ranks, int own_rank, int size);

class PlanCache {
 public:
  PlanCache(Participants participants, const Settings& settings)
      : participants_(std::move(participants)),
        settings_(settings),
        planner_(std::move(participants_.cluster)) {}

  // The result lasts until the next call. A repeated call is found with one comparison. If no
  // algorithm is `wanted`, the cost model picks one.
  const PreparedCall& find(const Call& call, const Algorithm* wanted) {
    if (suits(*latest_, call, wanted)) [[likely]] {
      return *latest_;
    }
    return look_up(call, wanted);
  }

  [[nodiscard]] Rivals rivals_for(const Call& call) const {
    return planner_.rivals(query_for(call));
  }
  // From this size on, the outputs of a host's ranks push each other out of its last-level cache.
  [[nodiscard]] size_t min_streaming_bytes() const {
    return (size_t{64} << 20) / std::max(2, planner_.largest_host());
  }

 private:
  static bool suits(const PreparedCall& prepared, const Call& call, const Algorithm* wanted) {
    return prepared.bound_plan != nullptr && prepared.call == call && prepared.wanted == wanted;
  }

  [[nodiscard]] Query query_for(const Call& call) const {
    return tutti::query_for(call, participants_.ranks.size(), settings_, settings_.wide_partials());
  }

  const PreparedCall& look_up(const Call& call, const Algorithm* wanted);
  BoundPlan& plan_for(const Algorithm& algorithm, const Call& call);

  Participants participants_;
  const Settings& settings_;
  Planner planner_;
  std::map<std::pair<const Algorithm*, int>, BoundPlan> plans_;  // By algorithm and root.
  std::array<PreparedCall, 256> calls_{};                        // By the call's hash.
  PreparedCall* latest_ = calls_.data();
  PreparedCall barrier_;
};

}  // namespace tutti
