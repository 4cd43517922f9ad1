// The ranks of a cluster, sorted so that those of each host, NUMA node and cache lie together. A
// walk in that order crosses each boundary once, however the ranks were numbered.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "algorithms/cluster.hpp"

namespace tutti::algorithms {

// Tier 0 joins the ranks of a cache, tier 1 the caches of a NUMA node, tier 2 the nodes of a host,
// and tier 3 the hosts. What a tier joins are its units.
inline constexpr int tier_count = 4;
inline constexpr int host_tier = 3;

struct Tier {
  // The position in `Layout::order` at which each unit starts, followed by the number of ranks.
  std::vector<int> starts;
  int teams = 1;
  int widest = 1;  // The most units that one team joins.
  LinkCosts link{};

  [[nodiscard]] int count() const { return static_cast<int>(starts.size()) - 1; }
  // The unit that holds a position of the order.
  [[nodiscard]] int unit_at(int position) const;
};

struct Layout {
  explicit Layout(Cluster agreed);

  [[nodiscard]] int hosts() const { return tiers[host_tier].count(); }
  [[nodiscard]] int host_of(int rank) const { return tiers[host_tier].unit_at(position[rank]); }
  [[nodiscard]] std::span<const int> ranks_of(int tier, int unit) const;

  Cluster cluster;
  int size;
  std::vector<int> ranks;  // 0, 1, 2 and so on.
  std::vector<int> order;
  std::vector<int> position;  // Each rank's index in `order`.
  std::array<Tier, tier_count> tiers;
  int smallest_host;  // In ranks.
  int largest_host = 1;
  // Whether S within each host and then S over the hosts is the same order as S(0, size).
  bool hosts_are_subtrees = false;
  LinkCosts local_link;  // The costs between the two most distant ranks of a host.
};

}  // namespace tutti::algorithms
