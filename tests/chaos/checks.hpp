// Checks the journals of a chaos run whose processes have all ended.
#pragma once

#include "tests/chaos/journal.hpp"

namespace tutti::testing::chaos {

struct Findings {
  // What must never happen, however slow the machine is.
  std::vector<std::string> safety;
  // Failures that no injected fault explains. Machine load can cause them, by keeping a rank from
  // running.
  std::vector<std::string> liveness;
  // True if one of the liveness failures is a short timeout, which many small stalls are enough to
  // cause.
  bool has_short_timeout = false;
};

// Times in the texts are counted from `origin`.
Findings check_journals(const Scenario& scenario, const SharedState& shared, double origin);

}  // namespace tutti::testing::chaos
