// Sorts a cluster's ranks by where they run, and finds the boundaries.
#include "algorithms/layout.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
#include <tuple>
#include <utility>

namespace tutti::algorithms {
namespace {

// The lowest tier at which two ranks are in one team.
int common_tier(const Site& a, const Site& b) {
  if (a.host != b.host) return host_tier;
  if (a.numa != b.numa) return 2;
  return a.cache != b.cache ? 1 : 0;
}

// Ranks that are not bound to a cache or a NUMA node are priced at the worst case.
LinkCosts link_of(const Cluster& cluster, int tier) {
  const auto all_bound = [&](int Site::*to) {
    return std::ranges::all_of(cluster.sites, [&](const Site& site) { return site.*to >= 0; });
  };
  if (tier == host_tier) return cluster.costs.network;
  if (!cluster.shared_memory) return cluster.costs.loopback;
  if (tier == 0 && all_bound(&Site::cache)) return cluster.costs.cache;
  return tier <= 1 && all_bound(&Site::numa) ? cluster.costs.numa : cluster.costs.host;
}

}  // namespace

int Tier::unit_at(int position) const {
  return static_cast<int>(std::ranges::upper_bound(starts, position) - starts.begin()) - 1;
}

Layout::Layout(Cluster agreed)
    : cluster(std::move(agreed)),
      size(static_cast<int>(cluster.sites.size())),
      ranks(size),
      position(size),
      smallest_host(size),
      local_link(link_of(cluster, 0)) {
  const std::vector<Site>& sites = cluster.sites;
  std::iota(ranks.begin(), ranks.end(), 0);
  order = ranks;
  std::ranges::sort(order, {}, [&](int rank) {
    return std::tuple(sites[rank].host, sites[rank].numa, sites[rank].cache, rank);
  });
  for (int i = 0; i < size; ++i) position[order[i]] = i;

  for (int level = 0; level < tier_count; ++level) {
    Tier& tier = tiers[level];
    tier.link = link_of(cluster, level);
    tier.starts = {0};
    int width = 1;
    for (int i = 1; i < size; ++i) {
      const int common = common_tier(sites[order[i - 1]], sites[order[i]]);
      if (common < level) continue;
      tier.starts.push_back(i);
      tier.teams += common > level ? 1 : 0;
      width = common > level ? 1 : width + 1;
      tier.widest = std::max(tier.widest, width);
    }
    tier.starts.push_back(size);
    if (level != host_tier && tier.widest > 1) local_link = tier.link;
  }

  for (int host = 0; host < hosts(); ++host) {
    const int count = static_cast<int>(ranks_of(host_tier, host).size());
    smallest_host = std::min(smallest_host, count);
    largest_host = std::max(largest_host, count);
  }
  const int before_last = tiers[host_tier].starts[hosts() - 1];
  hosts_are_subtrees = order == ranks && std::has_single_bit(static_cast<unsigned>(largest_host)) &&
                       before_last == (hosts() - 1) * largest_host;
}

std::span<const int> Layout::ranks_of(int tier, int unit) const {
  const std::vector<int>& starts = tiers[tier].starts;
  return {order.data() + starts[unit], order.data() + starts[unit + 1]};
}

}  // namespace tutti::algorithms
