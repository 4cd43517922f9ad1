// A team is the list of ranks that an algorithm runs on: the whole communicator, the ranks of one
// host, or one rank from each host.
#pragma once

#include <vector>

#include "algorithms/builder.hpp"
#include "algorithms/layout.hpp"

namespace tutti::algorithms {

struct TeamMember {
  int rank = 0;
  // The blocks that the member ends with in a reduce-scatter, and starts with in an allgather.
  Blocks share;
  // How many ranks' inputs it has summed when the team starts.
  int terms = 1;
};

struct Team {
  std::vector<TeamMember> members;
  int me = 0;    // This rank's position.
  int root = 0;  // The root's position.

  [[nodiscard]] int size() const { return static_cast<int>(members.size()); }
  // Positions wrap round, from -size() up.
  const TeamMember& operator[](int position) const { return members[(position + size()) % size()]; }

  // The total terms, and all the shares, of the members at positions [first, last).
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

// The team that joins `rank`'s unit to its siblings at a tier; `rank` need not be a member. Each
// unit is represented by one leader: `root` if the unit holds it, or else the unit's first rank.
// `backwards` reads the layout from its end.
Team leaders_of(const Layout& layout, int tier, int rank, int root, bool backwards = false);

}  // namespace tutti::algorithms
