#include "lib/gpu/topology.hpp"

#include <cstddef>

#include "transports/cuda_ipc/interpreter.hpp"

namespace tutti::device {
namespace {

using cuda::queue_slots;

constexpr size_t min_slot_bytes = cuda::header_bytes + 512;
constexpr size_t min_queue_bytes = queue_slots * min_slot_bytes;
constexpr size_t max_slot_bytes = max_message_bytes;
// One thread moves all the proxy's messages, so more channels would only make them smaller.
constexpr size_t proxy_channels = 8;
constexpr size_t proxy_credit_bytes = proxy_channels * cuda::credit_stride;
constexpr size_t max_proxy_queue_bytes = proxy_channels * queue_slots * max_slot_bytes;

// Beyond four channels, a further one is worth having only if its slots stay large.
cuda::Geometry geometry_for(size_t queue_bytes, size_t most_channels, size_t good_slot_bytes) {
  const size_t wanted = std::clamp(queue_bytes / queue_slots / 4, min_slot_bytes, good_slot_bytes);
  const size_t channels = std::clamp<size_t>(queue_bytes / queue_slots / wanted, 1, most_channels);
  const size_t slot = std::min(queue_bytes / queue_slots / channels, max_slot_bytes) / 128 * 128;
  const size_t room = slot - cuda::header_bytes;
  const size_t packed = std::min<size_t>(room / 8 / 64 * 64, 4096);
  return {uint32_t(channels), uint32_t(slot), uint32_t(room - 2 * packed), uint32_t(packed)};
}

// The findings, by index among the ranks that take part.
class Pairs {
 public:
  explicit Pairs(const Findings& findings) : findings_(findings) {}

  [[nodiscard]] int count() const { return int(findings_.ranks.size()); }
  [[nodiscard]] const GpuCard& card(int one) const { return findings_.cards[findings_.ranks[one]]; }
  [[nodiscard]] bool share_host(int one, int other) const {
    return findings_.hosts.sites[one].host == findings_.hosts.sites[other].host;
  }
  [[nodiscard]] bool share_gpu(int one, int other) const {
    return card(one).uuid == card(other).uuid && share_host(one, other);
  }
  [[nodiscard]] bool reach(int one, int other) const {
    const int first = findings_.ranks[one], second = findings_.ranks[other];
    return findings_.reaches(first, second) && findings_.reaches(second, first);
  }
  [[nodiscard]] bool map(int one, int other) const {
    return share_host(one, other) && card(one).may_map != 0 && card(other).may_map != 0 &&
           reach(one, other);
  }
  [[nodiscard]] PoolLayout layout(int one) const {
    const int rank = findings_.ranks[one];
    return {card(one).buffer_bytes, int(findings_.cards.size()), findings_.host_places[rank],
            findings_.places[rank]};
  }

  // Each rank joins the first group all of whose ranks it maps.
  [[nodiscard]] std::vector<Site> sites() const {
    std::vector<std::vector<int>> groups;
    std::vector<Site> sites;
    for (int one = 0; one < count(); ++one) {
      auto group = std::ranges::find_if(groups, [&](const std::vector<int>& members) {
        return std::ranges::all_of(members, [&](int other) { return map(one, other); });
      });
      if (group == groups.end()) group = groups.emplace(group);
      group->push_back(one);
      sites.push_back({int(group - groups.begin())});
    }
    return sites;
  }

 private:
  const Findings& findings_;
};

}  // namespace

PoolLayout::PoolLayout(size_t buffer_bytes, int ranks, int places, int own_place)
    : own_place_(own_place) {
  const size_t others = places - 1;
  transfer_slot_bytes = uint32_t(std::clamp<size_t>(
      buffer_bytes / 4 / std::max<size_t>(1, others) / cuda::transfer_slots / 128 * 128, 256,
      1 << 20));
  queue_bytes = std::max(min_queue_bytes, buffer_bytes / 4 * 3 / places / 128 * 128);
  if (others == 0) queue_bytes = std::min(queue_bytes, max_proxy_queue_bytes);
  max_ports = 2 * ranks + 2 > int(cuda::shared_ports) ? 2 * ranks + 2 : 0;

  transfer_queues_ = round_up(probed_word(places), 128);
  counts_ = transfer_queues_ + others * transfer_queue_bytes(transfer_slot_bytes);
  inboxes_ = counts(ranks);
  scratch = inboxes_ + others * (credit_bytes + queue_bytes);
  ports = scratch + queue_bytes;
  bytes = ports + size_t{max_ports} * cuda::max_channels * sizeof(cuda::Port);
}

size_t proxy_bytes_for(size_t buffer_bytes, int ranks, bool all_may_map) {
  const size_t queues = 2 * size_t(ranks - 1);
  return std::clamp(all_may_map ? buffer_bytes / 8 : buffer_bytes,
                    queues * (proxy_credit_bytes + min_queue_bytes),
                    queues * (proxy_credit_bytes + max_proxy_queue_bytes));
}

bool Findings::takes_turns() const {
  std::map<std::pair<int, std::array<char, 16>>, uint64_t> users;
  for (size_t index = 0; index < ranks.size(); ++index) {
    const GpuCard& card = cards[ranks[index]];
    const auto first = users.try_emplace({hosts.sites[index].host, card.uuid}, card.process).first;
    if (first->second != card.process) return true;
  }
  return false;
}

Topology::Topology(const Findings& findings)
    : own_rank(findings.own_rank),
      ranks(findings.ranks),
      takes_turns(findings.takes_turns()),
      links(findings.cards.size()) {
  const Pairs pairs(findings);
  const int own = int(std::ranges::find(ranks, own_rank) - ranks.begin());
  size_t queue_bytes = SIZE_MAX;
  bool any_proxied = false;
  bool any_shared = false;
  for (int one = 0; one < pairs.count(); ++one) {
    size_t proxied = 0;
    for (int other = 0; other < pairs.count(); ++other) {
      if (other == one) continue;
      proxied += pairs.map(one, other) ? 0 : 1;
      spans_hosts |= !pairs.share_host(one, other);
      any_shared |= pairs.share_gpu(one, other);
    }
    ranks_on_gpu += pairs.share_gpu(own, one) ? 1 : 0;
    queue_bytes = std::min(queue_bytes, pairs.layout(one).queue_bytes);
    if (proxied == 0) continue;
    any_proxied = true;
    queue_bytes =
        std::min(queue_bytes, pairs.card(one).proxy_bytes / (2 * proxied) - proxy_credit_bytes);
  }
  // A link between GPUs is full with fewer blocks than a GPU's own memory.
  geometry = any_proxied
                 ? geometry_for(queue_bytes, proxy_channels, 64 << 10)
                 : geometry_for(queue_bytes, cuda::max_channels / (any_shared ? 1 : 2), 32 << 10);
  cluster = {.sites = pairs.sites(),
             .shared_memory = false,
             .costs = costs_for_gpus(findings.hosts.costs, spans_hosts),
             .delay = findings.hosts.delay};

  const PoolLayout layout = pairs.layout(own);
  const Address pool = findings.pools[own_rank];
  scratch = pool + layout.scratch;
  ports = pool + layout.ports;
  max_ports = layout.max_ports;
  size_t carved = 0;
  const auto carve = [&](bool is_direct) {
    const size_t slots = carved + proxy_credit_bytes;
    const cuda::Queues queues{findings.proxy_queues + slots, findings.proxy_queues + carved,
                              is_direct ? findings.direct_queues + slots : 0};
    carved = slots + size_t{geometry.channels} * queue_slots * geometry.slot_bytes;
    return queues;
  };
  for (int other = 0; other < pairs.count(); ++other) {
    if (other == own) continue;
    const int peer = ranks[other];
    cuda::LinkEnd& link = links[peer];
    link = {
        .counts = pool + layout.counts(peer), .peer = peer, .is_proxied = !pairs.map(own, other)};
    if (link.is_proxied) {
      link.out = carve(pairs.reach(own, other));
      link.in = carve(pairs.reach(own, other));
      has_proxied_links = true;
      continue;
    }
    const Address here = pool + layout.inbox(findings.places[peer]);
    const Address there =
        findings.pools[peer] + pairs.layout(other).inbox(findings.places[own_rank]);
    link.out = {there + PoolLayout::credit_bytes, here};
    link.in = {here + PoolLayout::credit_bytes, there};
    if (!pairs.share_gpu(own, other) || pairs.card(own).process != pairs.card(other).process)
      continue;
    link.withdrawn = findings.pools[peer] + offsetof(cuda::State, failed);
    has_lending_links = true;
  }
}

}  // namespace tutti::device
