// A plan in the form in which the host executor reads it: each step has its operands sorted by
// kind, and pointers to the links of its peers.
#pragma once

#include "lib/engine/executor.hpp"
#include "lib/reduce/reduce.hpp"

namespace tutti {

struct StepPeer {
  Link* link;
  int peer;
  int term;  // For a source, its index in `terms`.
};

struct BoundStep {
  std::vector<StepPeer> receives;
  std::vector<StepPeer> sends;  // Once bound, the links of one window are next to each other.
  // One for each source. While the step runs, they point at its current segment.
  std::vector<Term> terms;
  // The local source and the local destination, or Place::peer where there is none.
  Place from = Place::peer;
  Place to = Place::peer;
  bool partial = false;      // Whether the result is a partial sum.
  bool is_last_use = false;  // The step writes output, which the plan does not read again.
  int own_term = 0;          // The local source's index in `terms`.
  int stage = 0;
  // Steps that only receive, each from other peers, form a run. The steps of a run take turns on
  // the tiles of a group, so that all their links are read at once. Any other step is a run by
  // itself.
  size_t run_begin = 0;
  bool ends_run = true;
  std::span<const int> blocks;
};

class BoundPlan {
 public:
  explicit BoundPlan(Plan built);
  BoundPlan(const BoundPlan&) = delete;
  BoundPlan& operator=(const BoundPlan&) = delete;

  // Looks up the links. Returns a peer that has none yet. With `request`, asks for all such links.
  std::optional<int> bind(PeerLinks& links, int channel, bool request);

  const Plan plan;
  std::vector<BoundStep> steps;
  std::vector<StepPeer> receivers;  // Each peer that any step sends to, once.
  bool is_bound = false;
};

}  // namespace tutti
