#include "tests/simulation/machines.hpp"

namespace tutti::simulation {

Machines::Machines(World& world, const Group& group, bool has_large_slots) {
  Dice& dice = world.dice;
  const int size = group.size;
  findings_.ranks = group.members;
  place_ranks(world, size);
  for (const int member : group.members) findings_.hosts.sites.push_back({hosts_[member]});

  // Simulated links cannot move device memory, so no rank reaches another host's.
  const uint64_t refusals = dice.one_in(3) ? dice.below(5) : 0;
  for (int pair = 0; pair < size * size; ++pair) {
    reaches_.push_back(hosts_[pair / size] == hosts_[pair % size] && dice.below(4) >= refusals);
  }
  findings_.reaches = [this, size](int from, int to) -> bool { return reaches_[from * size + to]; };

  const size_t usual = has_large_slots ? 2 << 20 : 4096 << dice.below(8);
  for (int rank = 0; rank < size; ++rank) {
    device::GpuCard& card = findings_.cards[rank];
    card.buffer_bytes = usual + (dice.one_in(4) ? dice.below(usual) / 1024 * 1024 : 0);
    card.proxy_bytes = device::proxy_bytes_for(card.buffer_bytes, size, dice.one_in(8));
    findings_.host_places.push_back(int(std::ranges::count(hosts_, hosts_[rank])));
    const device::PoolLayout layout(card.buffer_bytes, size, findings_.host_places[rank],
                                    findings_.places[rank]);
    findings_.pools.push_back(allocate(layout.bytes, std::byte{0}));
    proxy_queues_.push_back(allocate(card.proxy_bytes, std::byte{0xcd}));
  }
}

void Machines::place_ranks(World& world, int size) {
  Dice& dice = world.dice;
  const uint64_t hosts = dice.one_in(2) ? 1 : 1 + dice.below(std::min(size, 5));
  const uint64_t gpus = 1 + world.spread(3);
  const uint64_t processes = 1 + world.spread(3);
  for (int rank = 0; rank < size; ++rank) {
    const int host = int(dice.below(hosts));
    findings_.places.push_back(int(std::ranges::count(hosts_, host)));
    hosts_.push_back(host);
    findings_.cards.push_back({.process = host * processes + dice.below(processes),
                               .uuid = {char(dice.below(gpus))},
                               .may_map = 1});
  }
}

cuda::Address Machines::allocate(size_t bytes, std::byte value) {
  constexpr size_t alignment = 256;
  const std::vector<std::byte>& block = memory_.emplace_back(bytes + alignment, value);
  return device::round_up(device::address_of(block.data()), alignment);
}

device::Topology Machines::topology_of(int rank) const {
  device::Findings findings = findings_;
  findings.own_rank = rank;
  findings.proxy_queues = proxy_queues_[rank];
  return device::Topology(findings);
}

// A packet that no message has used lately has the number at which it was last renewed.
void Machines::age(const device::Topology& topology, uint32_t count) {
  const cuda::Geometry& geometry = topology.geometry;
  const size_t slots = size_t{geometry.channels} * cuda::queue_slots;
  const uint32_t renewed = count >> 30 == 3 ? 3U << 30 : count >> 30 > 0 ? 1U << 30 : 0;
  for (const int peer : topology.ranks) {
    const cuda::LinkEnd& link = topology.links[peer];
    if (peer == topology.own_rank || link.is_proxied) continue;
    for (size_t channel = 0; channel < geometry.channels; ++channel) {
      device::pinned_at<cuda::Counts>(link.counts)[channel] = {count, count};
      *device::pinned_at<uint32_t>(link.out.credits + channel * cuda::credit_stride) = count;
    }
    std::fill_n(device::pinned_at<uint64_t>(link.in.slots),
                slots * geometry.slot_bytes / sizeof(uint64_t), cuda::packet_of(0, renewed));
  }
}

}  // namespace tutti::simulation
