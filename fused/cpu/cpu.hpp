// Fused calls in host memory.
#pragma once

#include "fused/backend.hpp"

namespace tutti::fused {

// All ranks must call this together.
std::unique_ptr<Backend> make_cpu(TileComm& tile_comm);
std::unique_ptr<tutti_weights> make_cpu_weights(const Matrix& b);

}  // namespace tutti::fused
