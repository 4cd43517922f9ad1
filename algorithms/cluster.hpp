// What the ranks of a communicator agreed about their machines at init. It is the same on every
// rank, and with a call's signature it is all that a plan or its price may depend on.
#pragma once

#include <algorithm>
#include <vector>

#include "algorithms/cost.hpp"

namespace tutti {

// Where a rank runs. Equal numbers mean the same place; NUMA nodes and caches are numbered within
// their host. A rank that is not bound to one node or cache has -1 there.
struct Site {
  int host = 0;
  int numa = -1;
  int cache = -1;
};

inline constexpr int max_channels = 16;

struct Cluster {
  std::vector<Site> sites;    // One for each rank.
  bool shared_memory = true;  // Otherwise the ranks of one host talk through TCP.
  // Ranks per core on the most oversubscribed host. Above 1, ranks take turns on a core.
  double oversubscription = 1;
  Costs costs;
  int channels = 1;  // The most that a call may use.
  // These two are measured, and may differ between runs. No bit of a result may depend on them.
  double delay =
      0;          // A lower bound on the longest one-way delay, in seconds; 0 if paths are short.
  int depth = 1;  // Shape::depth.
};

// The depth that keeps a path with this one-way delay full. A path's bandwidth is not known, so
// this assumes as much as one thread can move: a deeper pipeline costs memory, and a shallower one
// speed.
inline int depth_for(double delay) {
  constexpr double tiles_per_second = 8e9 / (256 << 10);
  constexpr double max_depth = 64;
  return static_cast<int>(std::min(1 + delay * tiles_per_second, max_depth));
}

}  // namespace tutti
