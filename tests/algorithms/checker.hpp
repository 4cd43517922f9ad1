// Runs all the ranks' plans as the executor does, on symbolic values and over the smallest queues
// that a transport may offer. A step that can run stays able to, so one schedule that finishes
// shows that none deadlocks.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "algorithms/plan.hpp"

namespace tutti::checker {

struct Job {
  Collective collective = Collective::barrier;
  int root = 0;
  bool ordered = false;  // Its sums must have the order S(0, size).
  std::vector<Plan> plans;
};

struct Trial {
  int tiles = 1;
  bool in_place = false;
  // Unless 0, it seeds a length for each block, from no tiles to `tiles`.
  uint64_t uneven = 0;
};

// Returns the first fault, or nothing.
std::string find_fault(const Job& job, const Trial& trial);

// How many ranks finish while one has not started.
int finishers_without(const Job& job, int absent);

}  // namespace tutti::checker
