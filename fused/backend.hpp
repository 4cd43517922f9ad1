// A backend multiplies the tiles of a fused call, on the CPU or on a GPU, and reduce-scatters them.
#pragma once

#include "fused/tile_comm.hpp"

namespace tutti::fused {

// A backend keeps its scratch memory from call to call.
class Backend {
 public:
  virtual ~Backend() = default;
  // Checks the arguments that only this backend can judge. A refusal fails no communicator.
  virtual void validate(const Problem& /*problem*/) {}
  virtual void run(const Problem& problem) = 0;
};

}  // namespace tutti::fused
