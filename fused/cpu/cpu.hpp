// Fused calls in host memory.
#pragma once

#include "fused/processor.hpp"

namespace tutti::fused {

// Collective.
std::unique_ptr<Processor> make_cpu(Channel& channel);
std::unique_ptr<tutti_weights> make_cpu_weights(const Matrix& b);

}  // namespace tutti::fused
