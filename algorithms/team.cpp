// Forms teams from lists of ranks and from the tiers of a layout.
#include "algorithms/team.hpp"

namespace tutti::algorithms {

Team team_of(const Builder& plan, std::span<const int> ranks) {
  Team team;
  team.members.reserve(ranks.size());
  for (const int& rank : ranks) {
    if (rank == plan.rank()) team.me = team.size();
    if (rank == plan.root()) team.root = team.size();
    team.members.push_back({rank, {&rank, 1}});
  }
  return team;
}

Team owned_by_root(Team team, Blocks blocks) {
  for (TeamMember& member : team.members) member.share = {};
  team.members[team.root].share = blocks;
  return team;
}

Team leaders_of(const Layout& layout, int tier, int rank, int root, bool backwards) {
  const Tier& units = layout.tiers[tier];
  const int mine = units.unit_at(layout.position[rank]);
  const int roots = units.unit_at(layout.position[root]);
  int first = 0;
  int last = units.count();
  if (tier != host_tier) {
    const Tier& above = layout.tiers[tier + 1];
    const int parent = above.unit_at(layout.position[rank]);
    first = units.unit_at(above.starts[parent]);
    last = units.unit_at(above.starts[parent + 1]);
  }

  Team team;
  team.members.reserve(last - first);
  for (int i = 0; i < last - first; ++i) {
    const int unit = backwards ? last - 1 - i : first + i;
    const std::span<const int> ranks = layout.ranks_of(tier, unit);
    const int first_rank = backwards ? ranks.back() : ranks.front();
    team.members.push_back(
        {unit == roots ? root : first_rank, ranks, static_cast<int>(ranks.size())});
    if (unit == mine) team.me = i;
    if (unit == roots) team.root = i;
  }
  return team;
}

}  // namespace tutti::algorithms
