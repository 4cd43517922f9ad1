// Mapping and ranking.
#include "tools/run/placement.hpp"

#include <algorithm>
#include <deque>
#include <map>

#include "tools/run/connect.hpp"
#include "tools/run/text.hpp"

namespace tutti::run {
namespace {

// Entries with the same key share an agent.
std::pair<std::string, int> host_key(const HostEntry& entry) {
  if (is_this_host(entry.name)) return {};
  return {lower_case(entry.name), entry.port};
}

// The entry of each rank. A round fills every slot once, and rounds follow each other.
std::vector<size_t> deal(const std::vector<HostEntry>& entries, size_t size, Order order) {
  std::vector<size_t> owners;
  std::vector<int> placed(entries.size());
  std::deque<std::pair<size_t, int>> round;  // entries, and their free slots
  while (owners.size() < size) {
    if (round.empty()) {
      for (size_t index = 0; index < entries.size(); ++index) {
        const int free = std::min(entries[index].slots, entries[index].max_slots - placed[index]);
        if (free > 0) round.emplace_back(index, free);
      }
    }
    const auto [index, free] = round.front();
    round.pop_front();
    owners.push_back(index);
    ++placed[index];
    if (free > 1)
      round.emplace(order == Order::by_slot ? round.begin() : round.end(), index, free - 1);
  }
  return owners;
}

}  // namespace

std::vector<HostEntry> merged_by_host(const std::vector<HostEntry>& entries) {
  std::vector<HostEntry> hosts;
  std::map<std::pair<std::string, int>, size_t> index_of;
  for (const HostEntry& entry : entries) {
    const auto [found, is_new] = index_of.try_emplace(host_key(entry), hosts.size());
    if (is_new) {
      hosts.push_back(entry);
      continue;
    }
    HostEntry& host = hosts[found->second];
    host.slots = std::min(host.slots + entry.slots, max_ranks);
    host.max_slots = std::min(host.max_slots + entry.max_slots, max_ranks);
  }
  return hosts;
}

std::vector<Host> place_ranks(std::vector<HostEntry> entries, const Placement& placement) {
  const Order mapping = placement.mapping.value_or(Order::by_slot);
  if (placement.per_host || placement.ranking || mapping == Order::by_node) {
    entries = merged_by_host(entries);
  }
  int64_t slots = 0, room = 0;
  for (HostEntry& entry : entries) {
    entry.slots = placement.per_host.value_or(entry.slots);
    slots += entry.slots;
    room += entry.max_slots;
  }
  const int64_t size = placement.size ? *placement.size : slots;
  if (size > max_ranks) refuse("{} ranks are more than the limit of {}", size, max_ranks);
  if (size > room) refuse("{} ranks are more than the {} that max_slots allows", size, room);
  if (size > slots && !placement.oversubscribe) {
    refuse("{} ranks are more than the hosts' {} slots", size, slots);
  }

  std::vector<size_t> owners = deal(entries, size, mapping);
  if (placement.ranking) {
    for (HostEntry& entry : entries) entry.slots = 0;
    for (const size_t owner : owners) ++entries[owner].slots;
    owners = deal(entries, size, *placement.ranking);
  }

  std::vector<Host> hosts;
  std::map<std::pair<std::string, int>, size_t> index_of;
  for (int rank = 0; rank < size; ++rank) {
    const HostEntry& entry = entries[owners[rank]];
    const auto [found, is_new] = index_of.try_emplace(host_key(entry), hosts.size());
    if (is_new) hosts.push_back({entry.name, entry.port});
    hosts[found->second].ranks.push_back(rank);
  }
  return hosts;
}

}  // namespace tutti::run
