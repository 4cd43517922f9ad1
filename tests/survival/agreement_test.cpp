// Tests the agreement in the simulator. HISTORIES and FIRST_SEED choose the number of runs and the
// first seed.
#include <catch2/catch.hpp>

#include "tests/support/dice.hpp"
#include "tests/survival/simulator.hpp"

namespace tutti::testing {
namespace {

TEST_CASE("in every simulated history the ranks agree, and none hangs") {
  const uint64_t first = from_environment("FIRST_SEED", 0);
  const uint64_t histories = from_environment("HISTORIES", sanitized ? 1'000 : 100'000);
  SimulationResult total;
  for (uint64_t seed = first; seed < first + histories; ++seed) {
    const SimulationResult result = simulate(seed);
    if (!result.fault.empty()) FAIL("seed " << seed << ": " << result.fault);
    total.epochs += result.epochs;
    total.admissions += result.admissions;
    total.fenced_ranks += result.fenced_ranks;
    total.calls_settled_by_a_view += result.calls_settled_by_a_view;
  }
  // The histories must exercise the hard cases often enough.
  CHECK(total.epochs > histories);
  CHECK(total.admissions * uint64_t{100} > histories);
  CHECK(total.fenced_ranks * uint64_t{10} > histories);
  CHECK(total.calls_settled_by_a_view * uint64_t{10} > histories);
}

TEST_CASE("the simulator finds the fault when the agreement's caller breaks its contract") {
  const Flaw flaw =
      GENERATE(Flaw::commits_after_voting, Flaw::hides_contests, Flaw::omits_death_record);
  uint64_t seed = 0;
  while (seed < 100'000 && simulate(seed, flaw).fault.empty()) ++seed;
  CAPTURE(flaw, simulate(seed, flaw).fault);
  CHECK(seed < 100'000);
  CHECK(simulate(seed).fault.empty());
}

}  // namespace
}  // namespace tutti::testing
