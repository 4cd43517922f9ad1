// Runs one thread block of the real kernel on the simulation's thread.
#pragma once

#include <functional>

#include "transports/cuda_ipc/launch.hpp"

namespace tutti::simulation {

// `between` is called at the block's barriers, where the rest of the job may move on.
void run_block(const cuda::Launch& launch, uint32_t block, uint32_t blocks, uint32_t seed,
               const std::function<void()>& between);

}  // namespace tutti::simulation
