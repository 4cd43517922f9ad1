// Builds binomial and pipelined trees, and moves blocks up and down them.
#include "algorithms/tree.hpp"

#include <algorithm>

namespace tutti::algorithms {

std::vector<Team> tiers_of(const Layout& layout, int rank, int root, bool backwards) {
  std::vector<Team> teams(tier_count);
  for (int tier = 0; tier < tier_count; ++tier) {
    teams[tier] = leaders_of(layout, tier, rank, root, backwards);
  }
  return teams;
}

// Aligned groups of 1, 2, 4, ... members merge in pairs. A group is led by the root if it holds it,
// or else by its first member.
Tree binomial_tree(int rank, std::span<const Team> teams) {
  Tree tree;
  for (const Team& team : teams) {
    const auto leader = [&](int first, int width) {
      return team[first <= team.root && team.root < first + width ? team.root : first].rank;
    };
    for (int width = 1; width < team.size(); width *= 2) {
      const int mine = team.me - team.me % width;
      const int other = mine ^ width;
      if (other >= team.size()) continue;
      const int winner = leader(std::min(mine, other), 2 * width);
      if (winner != rank) {
        tree.parent = winner;
        tree.shares = team.shares(mine, std::min(mine + width, team.size()));
        return tree;
      }
      const int end = std::min(other + width, team.size());
      tree.branches.push_back(
          {{leader(other, width), team.terms(other, end)}, other < mine, team.shares(other, end)});
    }
  }
  return tree;
}

// Each team is a heap, counted from its root.
Tree pipelined_tree(int rank, std::span<const Team> teams, int arity) {
  Tree tree{.pipelined = true};
  for (const Team& team : teams) {
    const int size = team.size();
    const int me = (team.me - team.root + size) % size;
    for (int node = me; node > 0; node = (node - 1) / arity) ++tree.depth;
    if (team[team.me].rank != rank) continue;

    if (me > 0) tree.parent = team[team.root + (me - 1) / arity].rank;
    for (int child = arity * me + 1; child <= arity * me + arity && child < size; ++child) {
      int terms = 0;
      for (int first = child, width = 1; first < size; first = arity * first + 1, width *= arity) {
        terms += team.terms(team.root + first, team.root + std::min(first + width, size));
      }
      tree.branches.push_back({{team[team.root + child].rank, terms}});
    }
  }
  return tree;
}

void tree_reduce(Builder& plan, const Tree& tree, Blocks blocks) {
  std::vector<Addend> addends{plan.own()};
  for (const Branch& branch : tree.branches) {
    addends.insert(branch.precedes ? addends.begin() : addends.end(), branch.child);
    if (tree.pipelined && &branch != &tree.branches.back()) continue;
    plan.reduce(blocks, addends);
    addends = {plan.own()};
  }
  if (tree.parent >= 0) plan.send(blocks, tree.parent);
}

void tree_broadcast(Builder& plan, const Tree& tree, Blocks blocks) {
  if (tree.parent >= 0) plan.receive(blocks, tree.parent);
  for (size_t i = tree.branches.size(); i-- > 0;) {
    plan.send(blocks, tree.branches[i].child.rank);
  }
}

// A rank goes on sending tiles up for as long as the first one takes to come back down.
void tree_allreduce(Builder& plan, const Tree& tree, Blocks blocks) {
  plan.set_stage(-tree.depth);
  tree_reduce(plan, tree, blocks);
  plan.set_stage(tree.depth);
  tree_broadcast(plan, tree, blocks);
}

void tree_gather(Builder& plan, const Tree& tree) {
  for (const Branch& branch : tree.branches) plan.receive(branch.shares, branch.child.rank);
  plan.send(tree.shares, tree.parent);
}

void tree_scatter(Builder& plan, const Tree& tree) {
  plan.receive(tree.shares, tree.parent);
  for (size_t i = tree.branches.size(); i-- > 0;) {
    plan.send(tree.branches[i].shares, tree.branches[i].child.rank);
  }
}

// The inner nodes of a heap are its first half, so a heap read backwards has the other half.
void double_tree_allreduce(Builder& plan, const Layout& layout) {
  for (const int block : {0, 1}) {
    const bool backwards = block == 1;
    const int root = backwards ? layout.order.back() : layout.order.front();
    const std::vector<Team> teams = tiers_of(layout, plan.rank(), root, backwards);
    tree_allreduce(plan, pipelined_tree(plan.rank(), teams, 2), {&block, 1});
  }
}

}  // namespace tutti::algorithms
