// The recipes and routines that a communicator has worked out for its calls.
#pragma once

#include <array>
#include <map>

#include "algorithms/planner.hpp"
#include "lib/host/prepared_call.hpp"
#include "lib/settings/settings.hpp"

namespace tutti {

class Repertoire {
 public:
  Repertoire(Cluster cluster, int rank, const Settings& settings);

  // From now on only `ranks` take part, and `cluster` describes them.
  void regroup(Cluster cluster, std::vector<int> ranks);

  // The result lasts until the next call.
  const Recipe& find(const Call& call) {
    if (!suits(*latest_, call)) [[unlikely]] {
      look_up(call);
    }
    return *latest_;
  }
  // Likewise, but a repeated call before and after it is still found at once.
  const Recipe& barrier() {
    if (barrier_.routine == nullptr) prepare(barrier_, {});
    return barrier_;
  }

 private:
  static bool suits(const Recipe& recipe, const Call& call) {
    return recipe.routine != nullptr && recipe.call == call;
  }

  void look_up(const Call& call);
  void prepare(Recipe& recipe, const Call& call);
  void forget();
  Routine& routine_for(const Algorithm& algorithm, const Call& call);

  const int size_;
  const int rank_;
  const Settings& settings_;
  std::vector<int> ranks_;
  Planner planner_;
  std::map<std::pair<const Algorithm*, int>, Routine> routines_;
  std::array<Recipe, 256> recipes_{};  // By the call's hash.
  Recipe* latest_ = recipes_.data();
  Recipe barrier_;
};

}  // namespace tutti
