// Turns a plan into the program that the kernel reads. It is a pure function, and the tests give
// its result to the checker of plans.
#pragma once

#include "algorithms/plan.hpp"
#include "transports/cuda_ipc/program.hpp"

namespace tutti::device {

// A cuda::Program with its arrays, in words so that it is aligned. `links` is by rank. Throws
// TUTTI_UNSUPPORTED if a step has more terms than the kernel can add.
std::vector<uint64_t> lower(const Plan& plan, std::span<const cuda::LinkEnd> links);

}  // namespace tutti::device
