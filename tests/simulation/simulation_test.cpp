// Runs simulated jobs, and checks that they met every case that they are meant to.
#include <malloc.h>

#include <catch2/catch.hpp>
#include <ctime>

#include "algorithms/catalogue.hpp"
#include "lib/control/history.hpp"
#include "tests/simulation/jobs.hpp"

using namespace tutti;
using namespace tutti::simulation;

namespace {

uint64_t number_in(const char* variable, uint64_t otherwise) {
  const char* text = std::getenv(variable);
  return text != nullptr ? std::stoull(text) : otherwise;
}

// Runs jobs with successive seeds, and requires that `quick_calls` or more meet all the `cases`.
void simulate(const std::function<uint64_t(uint64_t, Coverage&)>& run_job, uint64_t quick_calls,
              const std::vector<std::string>& cases) {
#ifdef __GLIBC__
  // Large buffers come and go all the time, and fresh pages would cost more than all the rest.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
#endif
  const uint64_t first = number_in("SIMULATION_SEED", 1);
  const uint64_t wanted =
      number_in("SIMULATION_CALLS", testing::sanitized ? quick_calls / 100 : quick_calls);
  const std::clock_t start = std::clock();
  Coverage coverage;
  uint64_t calls = 0;
  uint64_t seed = first;
  for (; calls < wanted; ++seed) {
    INFO(fmt::format("after {} calls; replay with SIMULATION_SEED={} SIMULATION_CALLS=1", calls,
                     seed));
    REQUIRE_NOTHROW(calls += run_job(seed, coverage));
  }
  const double seconds = static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  fmt::print("{} calls in {} jobs, seeds {} to {}, {:.1f} s of CPU\n", calls, seed - first, first,
             seed - 1, seconds);

  std::map<std::string, uint64_t> counts = coverage.counts();
  if (std::getenv("SIMULATION_COVERAGE") != nullptr) {
    for (const auto& [name, count] : counts) fmt::print("{:>12}  {}\n", count, name);
  }
  if (wanted < quick_calls) return;
  for (const std::string& name : cases) {
    INFO(name);
    CHECK(counts[name] > 0);
  }
}

const std::vector<std::string> liberties{"link: full",
                                         "link: lends",
                                         "link: returns its own block",
                                         "link: moves a message only in flush",
                                         "link: fetches in pieces",
                                         "link: fetches into the caller's buffer",
                                         "link: withdraws what was lent",
                                         "link: real shared memory",
                                         "fault: a link throws",
                                         "fault: a link is cut",
                                         "fault: a rank dies"};

}  // namespace

TEST_CASE("collectives end rightly or with a cause over any links", "[collectives]") {
  std::vector<std::string> cases{"link: window full",
                                 "link: finds the bytes in its window",
                                 "job: more than 16 ranks",
                                 "job: goes on without a rank",
                                 "call: in place",
                                 "call: with a factor",
                                 "call: fused",
                                 "call: several tiles",
                                 "call: in a trial",
                                 "call: several channels",
                                 "call: several groups of tiles",
                                 "call: streaming stores",
                                 "cause: a lost peer",
                                 "cause: another call",
                                 "cause: another count",
                                 "cause: histories differ"};
  cases.insert(cases.end(), liberties.begin(), liberties.end());
  for (size_t collective = 0; collective < collective_names.size(); ++collective) {
    for (const Algorithm& algorithm : algorithms::catalogue(static_cast<Collective>(collective))) {
      cases.push_back(fmt::format("{}: {}", collective_names[collective], algorithm.name));
    }
  }
  simulate([](uint64_t seed, Coverage& coverage) { return run_collectives(seed, coverage); },
           40'000, cases);
}

TEST_CASE("kernels and proxies end rightly or with a cause over any links", "[gpu]") {
  std::vector<std::string> cases{"job: proxied links",
                                 "job: several hosts",
                                 "job: numbers wrap",
                                 "call: in place",
                                 "call: with a factor",
                                 "call: wide partial sums",
                                 "call: served",
                                 "call: several blocks",
                                 "call: channels share a block",
                                 "call: more tiles than slots",
                                 "call: may lend",
                                 "call: a program outside the launch",
                                 "call: ports outside shared memory",
                                 "cause: a lost peer",
                                 "cause: another call",
                                 "cause: another count",
                                 "cause: histories differ",
                                 "link: full",
                                 "link: moves a message only in flush",
                                 "link: fetches in pieces",
                                 "fault: a link throws",
                                 "fault: a link is cut",
                                 "fault: a rank dies"};
  for (size_t collective = 0; collective < collective_names.size(); ++collective) {
    cases.emplace_back(collective_names[collective]);
    if (!shares_one_buffer(static_cast<Collective>(collective)))
      cases.push_back(cases.back() + "v");
  }
  simulate(run_gpu_calls, 8'000, cases);
}

TEST_CASE("messages arrive once and in order over any links", "[messages]") {
  std::vector<std::string> cases{"send: one chunk",        "send: several chunks",
                                 "send: to its own rank",  "send: times out",
                                 "receive: times out",     "receive: does not match",
                                 "probe: finds a message", "cause: a lost peer",
                                 "cause: a withdrawal",    "link: made again"};
  cases.insert(cases.end(), liberties.begin(), liberties.end());
  cases.insert(cases.end(),
               {"device: answers late", "device: a route is not used", "device: set aside",
                "device: streams", "device: a stream is broken off"});
  simulate(run_messages, 300'000, cases);
}

// The executor then sends in the plan's order, as it would if it did not group links by window.
TEST_CASE("the simulation finds a message staged twice when links hide their window") {
  Coverage coverage;
  const auto run_jobs = [&] {
    for (uint64_t seed = 1; seed <= 500; ++seed) run_collectives(seed, coverage, true);
  };
  CHECK_THROWS_WITH(run_jobs(), Catch::Contains("staged twice"));
}

TEST_CASE("a seed replays its job") {
  const auto run_jobs = [] {
    Coverage coverage;
    for (uint64_t seed = 1; seed <= (testing::sanitized ? 3 : 20); ++seed) {
      run_collectives(seed, coverage);
      run_gpu_calls(seed, coverage);
      run_messages(seed, coverage);
    }
    return coverage.counts();
  };
  const auto first = run_jobs();
  CHECK(!first.empty());
  CHECK(run_jobs() == first);
}
