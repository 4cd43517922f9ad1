// A team is the list of ranks that an algorithm runs on: the whole communicator, the ranks of one
// host, or one rank from each host.
#pragma once

#include <vector>

#include "algorithms/builder.hpp"
#include "algorithms/layout.hpp"

namespace tutti::algorithms {

struct Member {
  int rank = 0;
  // The blocks that it ends with in a reduce-scatter, and starts with in an allgather.
  Blocks share;
  // How many ranks' inputs it has summed when the team starts.
  int terms = 1;
};

struct Team {
  std::vector<Member> members;
  int me = 0;    // This rank's position.
  int root = 0;  // The root's.

  [[nodiscard]] int size() const { return static_cast<int>(members.size()); }
  // Positions wrap round, from -size() up.
  const Member& operator[](int position) const { return members[(position + size()) % size()]; }

  // Those of the members at [first, last).
  [[nodiscard]] int terms(int first, int last) const {
    int sum = 0;
    for (int position = first; position < last; ++position) sum += (*this)[position].terms;
    return sum;
  }
  [[nodiscard]] std::vector<int> shares(int first, int last) const {
    std::vector<int> blocks;
    for (int position = first; position < last; ++position) {
      const Blocks share = (*this)[position].share;
      blocks.insert(blocks.end(), share.begin(), share.end());
    }
    return blocks;
  }
};

// Each rank's share is the block with its number. The shares point into `ranks`.
Team team_of(const Builder& plan, std::span<const int> ranks);

// Makes `blocks` the root's share, and leaves the others none.
Team owned_by_root(Team team, Blocks blocks);

// The team of a tier that stands above `rank`, which need not be in it. Each thing that the team
// joins is led by `root` if it holds that rank, or else by its first, and the leader stands for all
// its ranks. `backwards` reads the layout from its end.
Team leaders_of(const Layout& layout, int tier, int rank, int root, bool backwards = false);

}  // namespace tutti::algorithms
