// The recipes and routines that a communicator has worked out for its calls.
#pragma once

#include <array>
#include <map>

#include "algorithms/planner.hpp"
#include "lib/host/prepared_call.hpp"
#include "lib/settings/settings.hpp"

namespace tutti {

class PlanCache {
 public:
  PlanCache(Cluster cluster, int rank, const Settings& settings);

  // From now on only `ranks` take part, and `cluster` describes them.
  void regroup(Cluster cluster, std::vector<int> ranks);

  // The result lasts until the next call.
  const PreparedCall& find(const Call& call) {
    if (!suits(*latest_, call)) [[unlikely]] {
      look_up(call);
    }
    return *latest_;
  }
  // Likewise, but a repeated call before and after it is still found at once.
  const PreparedCall& barrier() {
    if (barrier_.bound_plan == nullptr) prepare(barrier_, {});
    return barrier_;
  }

 private:
  static bool suits(const PreparedCall& prepared, const Call& call) {
    return prepared.bound_plan != nullptr && prepared.call == call;
  }

  void look_up(const Call& call);
  void prepare(PreparedCall& prepared, const Call& call);
  void forget();
  BoundPlan& bound_plan_for(const Algorithm& algorithm, const Call& call);

  const int size_;
  const int rank_;
  const Settings& settings_;
  std::vector<int> ranks_;
  Planner planner_;
  std::map<std::pair<const Algorithm*, int>, BoundPlan> bound_plans_;
  std::array<PreparedCall, 256> prepared_calls_{};  // By the call's hash.
  PreparedCall* latest_ = prepared_calls_.data();
  PreparedCall barrier_;
};

}  // namespace tutti
