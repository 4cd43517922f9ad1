// Composes the flat algorithms over the teams within and across hosts. The phases lie at successive
// stages, so the network carries one tile while the hosts work on others.
#include "algorithms/hierarchical.hpp"

#include "algorithms/direct.hpp"
#include "algorithms/halving.hpp"
#include "algorithms/tree.hpp"

namespace tutti::algorithms {
namespace {

Team host_team(const Builder& plan, const Layout& layout) {
  return team_of(plan, layout.ranks_of(host_tier, layout.host_of(plan.rank())));
}

struct Leaders {
  Leaders(const Builder& plan, const Layout& layout, Blocks blocks)
      : local(owned_by_root(host_team(plan, layout), blocks)),
        across(leaders_of(layout, host_tier, plan.rank(), plan.root())) {}

  [[nodiscard]] bool leading() const { return local.me == local.root; }

  Team local;
  Team across;
};

class CrossTeams {
 public:
  // `share_of(host, cross)` gives the blocks that the host's member of a cross team owns.
  template <class ShareOf>
  CrossTeams(const Builder& plan, const Layout& layout, int count, const ShareOf& share_of)
      : local_(host_team(plan, layout)), blocks_of_(local_.size()) {
    for (int cross = 0; cross < count; ++cross) {
      Team team{.me = layout.host_of(plan.rank())};
      for (int host = 0; host < layout.hosts(); ++host) {
        const std::span<const int> ranks = layout.ranks_of(host_tier, host);
        team.members.push_back(
            {ranks[cross % ranks.size()], share_of(host, cross), static_cast<int>(ranks.size())});
      }
      const int member = cross % local_.size();
      for (int block : team.shares(0, team.size())) blocks_of_[member].push_back(block);
      if (member == local_.me) across_.push_back(std::move(team));
    }
    for (int i = 0; i < local_.size(); ++i) local_.members[i].share = blocks_of_[i];
  }

  // Stages 0 to 2.
  void reduce_scatter(Builder& plan) const {
    direct_reduce_scatter(plan, local_);
    for (const Team& cross : across_) {
      plan.set_stage(1);
      direct_reduce_scatter(plan, cross);
    }
  }

  // Stages 2 to 4.
  void allgather(Builder& plan) const {
    for (const Team& cross : across_) {
      plan.set_stage(2);
      direct_allgather(plan, cross);
    }
    plan.set_stage(3);
    direct_allgather(plan, local_);
  }

  // Stages 0 to 2.
  void butterfly_allreduce(Builder& plan) const {
    direct_reduce_scatter(plan, local_);
    for (const Team& cross : across_) algorithms::butterfly_allreduce(plan, cross);
    direct_allgather(plan, local_);
  }

 private:
  Team local_;
  std::vector<std::vector<int>> blocks_of_;  // For each local rank, its cross teams' blocks.
  std::vector<Team> across_;                 // This rank's cross teams.
};

// Where blocks belong to ranks, each lies in its owner's first cross team.
CrossTeams cross_teams_by_rank(const Builder& plan, const Layout& layout) {
  return {plan, layout, layout.largest_host, [&](int host, size_t cross) {
            const Blocks ranks = layout.ranks_of(host_tier, host);
            return cross < ranks.size() ? ranks.subspan(cross, 1) : Blocks{};
          }};
}

CrossTeams cross_teams_of_all_hosts(const Builder& plan, const Layout& layout) {
  return {plan, layout, layout.smallest_host, [&](int host, int cross) {
            return Blocks(layout.ranks).subspan(cross * layout.hosts() + host, 1);
          }};
}

}  // namespace

void leaders_allreduce(Builder& plan, const Layout& layout, Blocks blocks) {
  const Leaders teams(plan, layout, blocks);
  direct_reduce_scatter(plan, teams.local);
  if (teams.leading()) doubling_allreduce(plan, teams.across, blocks);
  direct_allgather(plan, teams.local);
}

void leaders_direct_allreduce(Builder& plan, const Layout& layout, Blocks blocks) {
  const Leaders teams(plan, layout, blocks);
  direct_reduce_scatter(plan, teams.local);
  if (teams.leading()) one_shot_allreduce(plan, teams.across, blocks);
  direct_allgather(plan, teams.local);
}

void leaders_broadcast(Builder& plan, const Layout& layout, Blocks blocks) {
  const Leaders teams(plan, layout, blocks);
  if (teams.leading()) tree_broadcast(plan, binomial_tree(plan.rank(), {&teams.across, 1}), blocks);
  direct_allgather(plan, teams.local);
}

void relay_broadcast(Builder& plan, const Layout& layout, Blocks blocks) {
  const Leaders teams(plan, layout, blocks);
  if (teams.leading()) {
    tree_broadcast(plan, pipelined_tree(plan.rank(), {&teams.across, 1}, 1), blocks);
  }
  direct_allgather(plan, teams.local);
}

void two_level_reduce_scatter(Builder& plan, const Layout& layout) {
  cross_teams_by_rank(plan, layout).reduce_scatter(plan);
}

void two_level_allgather(Builder& plan, const Layout& layout) {
  cross_teams_by_rank(plan, layout).allgather(plan);
}

void two_level_allreduce(Builder& plan, const Layout& layout) {
  const CrossTeams teams = cross_teams_of_all_hosts(plan, layout);
  teams.reduce_scatter(plan);
  teams.allgather(plan);
}

void two_level_butterfly_allreduce(Builder& plan, const Layout& layout) {
  cross_teams_of_all_hosts(plan, layout).butterfly_allreduce(plan);
}

}  // namespace tutti::algorithms
