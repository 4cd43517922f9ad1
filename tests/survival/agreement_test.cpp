// The agreement under the simulator. HISTORIES and FIRST_SEED choose other runs.
#include <catch2/catch.hpp>

#include "tests/support/dice.hpp"
#include "tests/survival/simulator.hpp"

namespace tutti::testing {
namespace {

TEST_CASE("in every simulated history the ranks agree, and none hangs") {
  const uint64_t first = from_environment("FIRST_SEED", 0);
  const uint64_t histories = from_environment("HISTORIES", sanitized ? 1'000 : 100'000);
  Chronicle total;
  for (uint64_t seed = first; seed < first + histories; ++seed) {
    const Chronicle chronicle = simulate(seed);
    if (!chronicle.fault.empty()) FAIL("seed " << seed << ": " << chronicle.fault);
    total.epochs += chronicle.epochs;
    total.admissions += chronicle.admissions;
    total.retirements += chronicle.retirements;
    total.calls_settled_by_a_view += chronicle.calls_settled_by_a_view;
  }
  // The histories have to be worth the name.
  CHECK(total.epochs > histories);
  CHECK(total.admissions * uint64_t{100} > histories);
  CHECK(total.retirements * uint64_t{10} > histories);
  CHECK(total.calls_settled_by_a_view * uint64_t{10} > histories);
}

TEST_CASE("the simulator finds the fault when a duty is left undone") {
  const Flaw flaw =
      GENERATE(Flaw::commits_after_voting, Flaw::hides_contests, Flaw::leaves_without_a_word);
  uint64_t seed = 0;
  while (seed < 100'000 && simulate(seed, flaw).fault.empty()) ++seed;
  CAPTURE(flaw, simulate(seed, flaw).fault);
  CHECK(seed < 100'000);
  CHECK(simulate(seed).fault.empty());
}

}  // namespace
}  // namespace tutti::testing
