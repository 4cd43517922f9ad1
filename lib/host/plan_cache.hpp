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

class PlanCache {
 public:
  PlanCache(Participants participants, const Settings& settings)
      : participants_(std::move(participants)),
        settings_(settings),
        planner_(std::move(participants_.cluster)) {}

  // The result lasts until the next call. A repeated call is found with one comparison.
  const PreparedCall& find(const Call& call) {
    if (suits(*latest_, call)) [[likely]] {
      return *latest_;
    }
    return look_up(call);
  }

 private:
  static bool suits(const PreparedCall& prepared, const Call& call) {
    return prepared.bound_plan != nullptr && prepared.call == call;
  }

  const PreparedCall& look_up(const Call& call);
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
