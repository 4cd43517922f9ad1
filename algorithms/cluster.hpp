// What the ranks of a communicator agreed about their machines at init. It is the same on every
// rank, and with a call's signature it is all that a plan or its price may depend on.
#pragma once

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

struct Cluster {
  std::vector<Site> sites;    // One for each rank.
  bool shared_memory = true;  // Otherwise the ranks of one host talk through TCP.
  // Ranks per core on the most oversubscribed host. Above 1, ranks take turns on a core.
  double oversubscription = 1;
  Costs costs;
};

}  // namespace tutti
