// The plan that a call would get on an imagined cluster.
#pragma once

#include "algorithms/plan.hpp"
#include "lib/settings/settings.hpp"

namespace tutti::info {

struct PlanQuestion {
  Collective collective = Collective::allreduce;
  tutti_dtype dtype = TUTTI_FLOAT32;
  tutti_op op = TUTTI_SUM;
  int64_t bytes = 1 << 20;
  std::vector<int> hosts{8};  // The ranks of each.
  bool interleaved = false;
  bool cuda = false;  // Each rank has a GPU, and the buffers are in its memory.
  int nodes = 1;      // In each host.
  int cores = 0;      // In each host; 0 for enough.
  double delay_milliseconds = 0;
  int rank = 0;
  int root = 0;
  std::vector<std::string> costs;  // As "name=value".
};

// Reads the ranks of each host from a list such as "8", "4,2" or "16x8,4".
std::vector<int> parse_hosts(const std::string& list);
void print_plan(const PlanQuestion& question, const Settings& settings);

}  // namespace tutti::info
