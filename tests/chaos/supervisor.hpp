// Performs one chaos run: starts its processes as a launcher would, resumes and replaces them, cuts
// and restores the network, and checks the journals.
#pragma once

#include <optional>

#include "tests/chaos/scenario.hpp"

namespace tutti::testing::chaos {

// Plain data, so that it can lie in shared memory.
struct RunResult {
  // For each fault that was injected, the call that its victim was in.
  std::array<std::optional<Phase>, 2> injected_in;
  int shrinks = 0;  // Counts successful calls, over all ranks. So does `rejoins`.
  int rejoins = 0;
  int repeats = 0;          // How often load made it necessary to run again with longer times.
  bool too_loaded = false;  // Load disturbed the last repeat too, so only safety was checked.
  std::array<char, 100'000> report{};  // Empty if all is well.
};

// The caller must have one thread, and must never have called tutti.
void perform_run(uint64_t seed, RunResult& result);

// Forks a child that ends with its parent and has the default signal handlers.
pid_t fork_child();

}  // namespace tutti::testing::chaos
