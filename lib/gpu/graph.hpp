// What a CUDA graph with tutti's kernels in it needs for as long as it can be replayed, which may
// be longer than its communicator lives.
#pragma once

#include "lib/gpu/memory.hpp"

namespace tutti::device {

// Tells the proxy that work is about to come. Any thread may ring it, one of CUDA's too.
struct Alarm {
  void ring() {
    rung_at = now();
    doorbell->ring();
  }

  std::shared_ptr<const Doorbell> doorbell;
  std::atomic<double> rung_at = 0;
};

struct Graph {
  std::shared_ptr<RankMemory> memory;  // Declared first, since the blocks go back to its heap.
  std::shared_ptr<Alarm> alarm;
  std::vector<PinnedHeap::Block> blocks;
  std::atomic<bool> is_destroyed = false;  // No replay runs or will run.
};

}  // namespace tutti::device
