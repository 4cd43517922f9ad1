// What a communicator has worked out for its calls: the algorithm, this rank's plan, and the tiles.
// A repeated call finds all that in one look.
#pragma once

#include <array>
#include <map>

#include "algorithms/planner.hpp"
#include "lib/control/history.hpp"
#include "lib/reduce/reduce.hpp"
#include "lib/settings/settings.hpp"

namespace tutti {

// A plan, and the peers that it names.
struct Routine {
  Plan plan;
  std::vector<int> peers;
  std::vector<int> receivers;
  bool linked = false;  // Set by the executor once it has a link to each peer.
};

// Where a block's slice of a tile begins, and how long it is at most, in elements.
struct Tiling {
  size_t slice = 0;
  size_t tiles = 1;
  size_t tile_stride = 0;
  size_t block_stride = 0;  // Not 0 if the blocks share one buffer, cut up anew in each tile.
};

struct Recipe {
  Call call;
  Routine* routine = nullptr;
  Reduction reduction{};
  size_t element_size = 0;
  size_t max_slice = 0;
  Tiling tiling;  // Not for an uneven form, whose longest block decides.
};

// The same on every rank that knows `count`, the elements in the buffer or in its longest block.
Tiling tiling_of(const Recipe& recipe, size_t count);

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
