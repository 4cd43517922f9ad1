// Runs all the ranks' plans as the executor does, on symbolic values and over the shortest queues
// that a transport may offer. A step that is ready stays ready until it runs, so if one schedule
// finishes, no schedule deadlocks.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "algorithms/plan.hpp"

namespace tutti::checker {

// What a kernel's program says of a step, beyond the plan.
struct KernelStep {
  size_t group_steps;  // The steps of its group wait together, and then run at once.
  Place lent;          // Where its peers may read its result, or Place::peer.
};

struct Job {
  Collective collective = Collective::barrier;
  int root = 0;
  bool ordered = false;  // If true, sums must have the reproducible order, S(0, size).
  std::vector<Plan> plans;
  // The ranks of each host. If given, sums must have the order S within each and then over them.
  std::vector<std::vector<int>> hosts;
  // By rank and step, if kernels run the plans. Their links then share no window.
  std::vector<std::vector<KernelStep>> kernel_steps;
};

struct Trial {
  int tiles = 1;
  bool in_place = false;
  // If not 0, the seed that gives each block its own length, from 0 to `tiles` tiles.
  uint64_t uneven = 0;
  // The first tile travels even if it is empty, except on a kernel's channels other than 0.
  bool forces_first_tile = true;
};

// Describes the first fault in the plans. Empty if there is none.
std::string find_fault(const Job& job, const Trial& trial);

// How many ranks finish if rank `absent` never starts.
int finishers_without(const Job& job, int absent);

}  // namespace tutti::checker
