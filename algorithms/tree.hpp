// Trees, and the collectives that run on any of them. A tree spans several teams, innermost first,
// each hanging from one member of the next. Over the tiers of a layout, it thus enters each host,
// NUMA node and cache once.
#pragma once

#include <span>
#include <vector>

#include "algorithms/team.hpp"

namespace tutti::algorithms {

struct Branch {
  Addend child;
  bool precedes = false;    // Its ranks come before this one in the order of a sum.
  std::vector<int> shares;  // Those of all the branch's ranks; only in a binomial tree.
};

// One rank's view of a tree.
struct Tree {
  int parent = -1;
  std::vector<Branch> branches;  // The smallest first.
  std::vector<int> shares;       // As the parent's Branch lists them.
  // All the children's tiles come at the same pace, and a rank at this depth works as many stages
  // from the root. Otherwise each child sends in a round of its own.
  bool pipelined = false;
  int depth = 0;
};

std::vector<Team> tiers_of(const Layout& layout, int rank, int root, bool backwards = false);

// The fewest rounds. Over one team, its sums have the order S(0, size) whichever the root.
Tree binomial_tree(int rank, std::span<const Team> teams);
// Up to `arity` children in each team: 1 gives a chain, and 2 a binary tree.
Tree pipelined_tree(int rank, std::span<const Team> teams, int arity);

void tree_reduce(Builder& plan, const Tree& tree, Blocks blocks);
void tree_broadcast(Builder& plan, const Tree& tree, Blocks blocks);
void tree_allreduce(Builder& plan, const Tree& tree, Blocks blocks);
void tree_gather(Builder& plan, const Tree& tree);
void tree_scatter(Builder& plan, const Tree& tree);

// Two binary trees with a block each. A rank with children in one is a leaf in the other, so no
// host sends more than twice the buffer.
void double_tree_allreduce(Builder& plan, const Layout& layout);

}  // namespace tutti::algorithms
