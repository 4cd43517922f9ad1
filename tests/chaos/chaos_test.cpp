// Injects seeded faults into seeded programs of real processes, which then recover as a user's
// would. CHAOS_SEED, CHAOS_RUNS and CHAOS_JOBS choose the first seed, the number of runs, and how
// many run at once.
#include <sys/wait.h>
#include <unistd.h>

#include <catch2/catch.hpp>

#include "tests/chaos/journal.hpp"
#include "tests/chaos/supervisor.hpp"
#include "tests/support/hosts.hpp"

namespace tutti::testing::chaos {
namespace {

class Statistics {
 public:
  void add(const Scenario& scenario, const RunResult& result) {
    ++runs_;
    for (size_t index = 0; index < scenario.faults.size(); ++index) {
      const std::optional<Phase> phase = result.injected_in.at(index);
      if (!phase) continue;
      ++injections_.at(static_cast<size_t>(scenario.faults[index].kind))
            .at(static_cast<size_t>(*phase));
    }
    ++by_faults_.at(result.injected_in[0].has_value() + result.injected_in[1].has_value());
    shrinks_ += result.shrinks;
    rejoins_ += result.rejoins;
    repeated_ += result.repeats > 0;
    too_loaded_ += result.too_loaded;
    if (result.report[0] != 0) failed_ += fmt::format(" {}", scenario.seed);
  }

  void print() const {
    fmt::print("Faults, by the call that their victim was in:\n{:9}", "");
    for (const char* phase : phase_names) fmt::print("{:>11}", phase);
    for (size_t kind = 0; kind < fault_names.size(); ++kind) {
      fmt::print("\n{:9}", fault_names.at(kind));
      for (const int count : injections_.at(kind)) fmt::print("{:11}", count);
    }
    fmt::print(
        "\n{} runs: {} with one fault, {} with two, {} ended before their fault. Ranks shrank {} "
        "times and rejoined {} times.\nBecause of load, {} were repeated with longer times, and {} "
        "were checked for safety only.\n",
        runs_, by_faults_[1], by_faults_[2], by_faults_[0], shrinks_, rejoins_, repeated_,
        too_loaded_);
  }

  const std::string& failed_seeds() const { return failed_; }
  bool was_mostly_checked() const { return 2 * too_loaded_ <= runs_; }

 private:
  std::array<std::array<int, phase_names.size()>, fault_names.size()> injections_{};
  std::array<int, 3> by_faults_{};
  int runs_ = 0;
  int shrinks_ = 0;
  int rejoins_ = 0;
  int repeated_ = 0;
  int too_loaded_ = 0;
  std::string failed_;
};

// Runs the chosen seeds that need network namespaces if `with_hosts`, and otherwise the rest.
void run_seeds(bool with_hosts) {
  const uint64_t first = from_environment("CHAOS_SEED", 1);
  const uint64_t runs = from_environment("CHAOS_RUNS", sanitized ? 20 : 120);
  const uint64_t jobs = from_environment("CHAOS_JOBS", sanitized ? 4 : 16);
  REQUIRE(jobs > 0);

  struct Running {
    Scenario scenario;
    std::shared_ptr<void> memory;
  };
  std::map<pid_t, Running> running;
  Statistics statistics;
  const auto collect_one = [&] {
    int status = 0;
    const auto ended = running.extract(wait(&status));
    REQUIRE(status == 0);
    const auto& [scenario, memory] = ended.mapped();
    const auto& result = *static_cast<const RunResult*>(memory.get());
    statistics.add(scenario, result);
    if (result.report[0] == 0) return;
    fmt::print("\nCHAOS_SEED={} CHAOS_RUNS=1 failed: {}\n", scenario.seed, result.report.data());
  };
  for (uint64_t seed = first; seed < first + runs; ++seed) {
    const Scenario scenario(seed);
    if ((scenario.hosts > 0) != with_hosts) continue;
    if (running.size() == jobs) collect_one();
    const std::shared_ptr<void> memory = map_shared(sizeof(RunResult));
    const pid_t supervisor = fork_child();
    if (supervisor == 0) {
      perform_run(seed, *new (memory.get()) RunResult);
      _exit(EXIT_SUCCESS);
    }
    running.emplace(supervisor, Running{scenario, memory});
  }
  while (!running.empty()) collect_one();
  statistics.print();
  INFO("failed seeds:" << statistics.failed_seeds());
  CHECK(statistics.failed_seeds().empty());
  CHECK(statistics.was_mostly_checked());
}

TEST_CASE("after kills, stops and resets, nothing is wrong, lost or stuck") { run_seeds(false); }

TEST_CASE("after cuts and other faults between hosts, nothing is wrong, lost or stuck") {
  if (!Hosts::available()) return;
  run_seeds(true);
}

}  // namespace
}  // namespace tutti::testing::chaos
