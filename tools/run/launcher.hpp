// The launcher sends the job to each host's agent, and decides when and how the job ends.
#pragma once

#include "tools/run/job.hpp"

namespace tutti::run {

// Runs the job to its end, and returns the status of its first failure, or 0.
int launch(const Job& job);

}  // namespace tutti::run
