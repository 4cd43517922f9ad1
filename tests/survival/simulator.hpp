// Runs the real agreement in a made-up world, in which a seed decides the order of all events, and
// any of them may be followed by a crash, a pause or a split of the network.
#pragma once

#include <cstdint>
#include <string>

namespace tutti::testing {

// A duty of the agreement's surroundings that is left undone, to show that the checks can fail.
enum class Flaw : uint8_t { none, commits_after_voting, hides_contests, leaves_without_a_word };

struct Chronicle {
  std::string fault;  // Empty if all promises held.
  uint32_t epochs = 0;
  int admissions = 0;
  int retirements = 0;
  int calls_settled_by_a_view = 0;
};

Chronicle simulate(uint64_t seed, Flaw flaw = Flaw::none);

}  // namespace tutti::testing
