// The program that each process of a chaos run executes, with what a user would do after an error.
#pragma once

#include "tests/chaos/journal.hpp"

namespace tutti::testing::chaos {

// Returns, or exits with status 0, whatever tutti's calls give: the journal is judged afterwards.
// Only wrong data ends the process with another status.
void run_program(const Scenario& scenario, SharedState& shared, int process,
                 const Settings& settings);

}  // namespace tutti::testing::chaos
