// The hosts, processes and GPUs of a simulated job, with plain memory in place of the driver's.
#pragma once

#include <deque>

#include "lib/gpu/topology.hpp"
#include "tests/simulation/scenario.hpp"

namespace tutti::simulation {

class Machines {
 public:
  // With `has_large_slots` there is room for messages that are worth lending.
  Machines(World& world, const Group& group, bool has_large_slots);

  // What set-up would give the rank.
  [[nodiscard]] device::Topology topology_of(int rank) const;
  [[nodiscard]] cuda::Address pool_of(int rank) const { return findings_.pools[rank]; }
  // Makes the rank's mapped links look as if each channel had carried `count` messages. The proxy
  // has counts of its own, which start at 0.
  static void age(const device::Topology& topology, uint32_t count);

 private:
  void place_ranks(World& world, int size);
  cuda::Address allocate(size_t bytes, std::byte value);

  device::Findings findings_;
  std::vector<int> hosts_;
  std::vector<bool> reaches_;  // By both ranks.
  std::vector<cuda::Address> proxy_queues_;
  std::deque<std::vector<std::byte>> memory_;
};

}  // namespace tutti::simulation
