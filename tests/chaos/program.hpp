// The program that each process of a chaos run executes, with what a user would do after an error.
#pragma once

#include "tests/chaos/journal.hpp"

namespace tutti::testing::chaos {

// Returns, or exits with status 0, even if tutti's calls fail, since the journal is checked
// afterwards. Only wrong data ends the process with another status.
void run_program(const Scenario& scenario, SharedState& shared, int process,
                 const Settings& settings);

}  // namespace tutti::testing::chaos
