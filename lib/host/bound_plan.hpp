// A plan in the form in which the executor reads it: each step with its operands sorted by kind,
// and with the links of its peers at hand.
#pragma once

#include <optional>

#include "algorithms/plan.hpp"
#include "lib/engine/peer_links.hpp"
#include "lib/reduce/reduce.hpp"

namespace tutti {

struct StepPeer {
  Link* link;
  int peer;
  int term;  // For a source, its place among the terms.
};

struct BoundStep {
  std::vector<StepPeer> receives;
  std::vector<StepPeer> sends;  // Once bound, those of one window are next to each other.
  // One for each source. While the step runs, they point at its current piece.
  std::vector<Term> terms;
  // The local source and the local destination, or Place::peer where there is none.
  Place from = Place::peer;
  Place to = Place::peer;
  bool partial = false;      // The result.
  bool is_last_use = false;  // It writes output, which the plan does not read again.
  int own_term = 0;
  int stage = 0;
  std::span<const int> blocks;
};

class BoundPlan {
 public:
  explicit BoundPlan(Plan built);
  BoundPlan(const BoundPlan&) = delete;
  BoundPlan& operator=(const BoundPlan&) = delete;

  // Takes up the links. Returns a peer to whom there is none yet, having requested all if asked to.
  std::optional<int> bind(PeerLinks& links, bool request);

  const Plan plan;
  std::vector<BoundStep> actions;
  std::vector<StepPeer> receivers;  // Each once.
  bool bound = false;
};

}  // namespace tutti
