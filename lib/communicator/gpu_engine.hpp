// What carries out a communicator's work on a GPU. lib/gpu implements it, and this is all
// that the communicator knows of it.
#pragma once

#include "lib/engine/work.hpp"

namespace tutti {

class GpuEngine {
 public:
  virtual ~GpuEngine() = default;

  // Returns when the work's parts on the device are done, or at the deadline.
  virtual void wait(const Work& work, double deadline) = 0;
  // If the device has given a call up, returns once the communicator has failed for it.
  virtual void settle() = 0;
  // Finishes all its work, and frees what it holds.
  virtual void close() = 0;
};

}  // namespace tutti
