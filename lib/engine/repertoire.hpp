// The recipes and routines that a communicator has worked out for its calls.
#pragma once

#include <array>
#include <map>

#include "algorithms/planner.hpp"
#include "lib/engine/recipe.hpp"
#include "lib/settings/settings.hpp"

namespace tutti {

class Repertoire {
 public:
  Repertoire(Cluster cluster, int rank, const Settings& settings);

  // The result lasts until the next call.
  const Recipe& find(const Call& call) {
    if (!suits(*latest_, call)) [[unlikely]] {
      look_up(call);
    }
    return *latest_;
  }

 private:
  static bool suits(const Recipe& recipe, const Call& call) {
    return recipe.routine != nullptr && recipe.call == call;
  }

  void look_up(const Call& call);
  Routine& routine_for(const Algorithm& algorithm, int root);

  const int size_;
  const int rank_;
  const Settings& settings_;
  const Planner planner_;
  std::map<std::pair<const Algorithm*, int>, Routine> routines_;
  std::array<Recipe, 256> recipes_{};  // By the call's hash.
  Recipe* latest_ = recipes_.data();
};

}  // namespace tutti
