// Simulated jobs. All that happens in one follows from its seed. Each returns how many calls it
// made, and throws a Violation at the first thing that is wrong.
#pragma once

#include "tests/simulation/world.hpp"

namespace tutti::simulation {

// A collective counts once, however many ranks take part. With `hides_windows` the links break
// their contract, in that they do not say which of them share a window.
uint64_t run_collectives(uint64_t seed, Coverage& coverage, bool hides_windows = false);
uint64_t run_gpu_calls(uint64_t seed, Coverage& coverage);
// Each send, receive and probe counts.
uint64_t run_messages(uint64_t seed, Coverage& coverage);

}  // namespace tutti::simulation
