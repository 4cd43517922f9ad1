// Runs the real agreement in a simulated network. A seed decides the order of all events, and any
// event may be followed by a crash, a pause or a network partition.
#pragma once

#include <cstdint>
#include <string>

namespace tutti::testing {

// A deliberate bug in the code around the agreement, to show that the checks can fail.
enum class Flaw : uint8_t { none, commits_after_voting, hides_contests, omits_death_record };

struct SimulationResult {
  std::string fault;  // Empty if every invariant held.
  uint32_t epochs = 0;
  int admissions = 0;
  int fenced_ranks = 0;
  int calls_settled_by_a_view = 0;
};

SimulationResult simulate(uint64_t seed, Flaw flaw = Flaw::none);

}  // namespace tutti::testing
