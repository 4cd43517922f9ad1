// The lane that carries out a communicator's work on a GPU. lib/gpu implements it, and this is all
// that the communicator knows of it.
#pragma once

#include "lib/engine/lane.hpp"

namespace tutti {

class GpuEngine : public Lane {
 public:
  using Lane::Lane;

  // Returns when the streams have passed all collectives, those of launched graphs too.
  virtual void await_collectives() = 0;
  // The same for the sends and receives of launched graphs.
  virtual void await_replayed_transfers() = 0;
  // Returns when a send from host memory can overtake none from CUDA memory with its peer and tag.
  virtual void await_sends_before(const Transfer& send) = 0;
  // The ranks that took part in its last collective. Null if one on host memory has come since.
  [[nodiscard]] virtual Mask active() const = 0;
  // Follows `close`, and frees what no graph needs.
  virtual void release() = 0;
};

}  // namespace tutti
