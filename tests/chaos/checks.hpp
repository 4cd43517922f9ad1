// Judges the journals of a chaos run whose processes have all ended.
#pragma once

#include "tests/chaos/journal.hpp"

namespace tutti::testing::chaos {

struct Findings {
  // What must never happen, however slow the machine is.
  std::vector<std::string> safety;
  // Failures that the faults do not explain. A rank that load has kept from running would.
  std::vector<std::string> liveness;
  // One of those is a short timeout that ran out, for which many small stalls are cause enough.
  bool has_short_timeout = false;
};

// Times in the texts are counted from `origin`.
Findings check_journals(const Scenario& scenario, const SharedState& shared, double origin);

}  // namespace tutti::testing::chaos
