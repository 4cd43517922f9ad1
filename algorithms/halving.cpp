// At distance d the team falls into aligned groups of 2d members, each with a left half of d and a
// right half. Where the team ends, the right half is short and its members take several partners.
// That keeps the order of S, and spares the two rounds that folding to a power of two would cost.
#include "algorithms/halving.hpp"

#include <algorithm>
#include <bit>

namespace tutti::algorithms {
namespace {

// The member of a half of `count` that is responsible for offset `offset` of a full one.
int responsible_member(int offset, int count) {
  int member = 0;
  while (!std::has_single_bit(static_cast<unsigned>(count))) {
    const int half = static_cast<int>(std::bit_floor(static_cast<unsigned>(count)));
    const bool right = (offset & half) != 0;
    member += right ? half : 0;
    count = right ? count - half : half;
  }
  return member + offset % count;
}

struct Pairing {
  Addend partner;
  // The pair stands for two offsets in its group, one in each half.
  int mine;
  int theirs;
};

// This rank's pairings at one distance. There are none if its group has no right half.
std::vector<Pairing> pairings(const Team& team, int distance) {
  const int left = team.me - team.me % (2 * distance);
  const int right = left + distance;
  const int count = std::min(distance, team.size() - right);
  if (count <= 0) return {};
  if (team.me < right) {
    const int offset = team.me - left;
    const int partner = team[right + responsible_member(offset, count)].rank;
    return {{{partner, team.terms(right, right + count)}, offset, offset + distance}};
  }
  std::vector<Pairing> found;
  const int terms = team.terms(left, right);
  for (int offset = 0; offset < distance; ++offset) {
    if (right + responsible_member(offset, count) != team.me) continue;
    found.push_back({{team[left + offset].rank, terms}, offset + distance, offset});
  }
  return found;
}

void add_in_order(Builder& plan, Blocks blocks, const Pairing& pair) {
  if (pair.mine < pair.theirs) return plan.reduce(blocks, {plan.own(), pair.partner});
  plan.reduce(blocks, {pair.partner, plan.own()});
}

// Visits the positions first, first + stride, ... in the order in which halving tells them apart.
template <class Visit>
void visit_class(int first, int stride, int size, const Visit& visit) {
  if (first >= size) return;
  if (first + stride >= size) return visit(first);
  visit_class(first, 2 * stride, size, visit);
  visit_class(first + stride, 2 * stride, size, visit);
}

// The shares of the members that have one offset in their groups.
std::vector<int> shares_at(const Team& team, int offset, int distance) {
  std::vector<int> blocks;
  visit_class(offset, 2 * distance, team.size(), [&](int position) {
    for (int block : team.members[position].share) blocks.push_back(block);
  });
  return blocks;
}

void butterfly_allgather(Builder& plan, const Team& team) {
  const auto farthest = static_cast<int>(std::bit_floor(team.members.size() - 1));
  for (int distance = farthest; distance > 0; distance /= 2) {
    const std::vector<Pairing> pairs = pairings(team, distance);
    for (const Pairing& pair : pairs) {
      plan.send(shares_at(team, pair.mine, distance), pair.partner.rank);
    }
    for (const Pairing& pair : pairs) {
      plan.receive(shares_at(team, pair.theirs, distance), pair.partner.rank);
    }
  }
}

}  // namespace

void doubling_allreduce(Builder& plan, const Team& team, Blocks blocks) {
  for (int distance = 1; distance < team.size(); distance *= 2) {
    const std::vector<Pairing> pairs = pairings(team, distance);
    if (pairs.empty()) continue;
    // All members of a half hold the same sum, so a member needs only its first partner's.
    const Pairing& first = pairs.front();
    const bool is_unneeded = first.mine < first.theirs && team.me + distance >= team.size();
    for (const Pairing& pair : pairs) {
      if (!is_unneeded) plan.send(blocks, pair.partner.rank);
    }
    add_in_order(plan, blocks, first);
  }
}

void butterfly_reduce_scatter(Builder& plan, const Team& team) {
  for (int distance = 1; distance < team.size(); distance *= 2) {
    const std::vector<Pairing> pairs = pairings(team, distance);
    for (const Pairing& pair : pairs) {
      plan.send(shares_at(team, pair.theirs, distance), pair.partner.rank);
    }
    for (const Pairing& pair : pairs)
      add_in_order(plan, shares_at(team, pair.mine, distance), pair);
  }
}

void butterfly_allreduce(Builder& plan, Team team) {
  // Dealt out in this order, the blocks of every message are neighbours in the buffer.
  const std::vector<int> blocks = team.shares(0, team.size());
  const int* next = blocks.data();
  visit_class(0, 1, team.size(), [&](int position) { team.members[position].share = {next++, 1}; });
  butterfly_reduce_scatter(plan, team);
  butterfly_allgather(plan, team);
}

// A member that holds the shares of the next d gets d more from the one that is d ahead.
void bruck_allgather(Builder& plan, const Team& team) {
  for (int distance = 1; distance < team.size(); distance *= 2) {
    const int count = std::min(distance, team.size() - distance);
    const int ahead = team.me + distance;
    plan.send(team.shares(team.me, team.me + count), team[team.me - distance].rank);
    plan.receive(team.shares(ahead, ahead + count), team[ahead].rank);
  }
}

// A block that has k positions to go makes one hop for each bit of k. Between hops, it takes
// the slot of the block that had as far to go from there. A message has one destination, so the
// blocks that arrive and those that only pass through travel apart.
void bruck_alltoall(Builder& plan, const Team& team) {
  for (int k = 1; k < team.size(); ++k) {
    plan.move(team[team.me + k].share, {Place::input}, {Place::scratch});
  }
  for (int distance = 1; distance < team.size(); distance *= 2) {
    std::vector<int> last_hop;
    std::vector<int> arriving;
    std::vector<int> passing;
    for (int k = distance; k < team.size(); ++k) {
      if ((k & distance) == 0) continue;
      (k < 2 * distance ? last_hop : passing).push_back(team[team.me + k].rank);
      if (k < 2 * distance) arriving.push_back(team[team.me - k].rank);
    }
    const Operand ahead{.place = Place::peer, .peer = team[team.me + distance].rank};
    const Operand behind{.place = Place::peer, .peer = team[team.me - distance].rank};
    plan.move(last_hop, {Place::scratch}, ahead);
    plan.move(passing, {Place::scratch}, ahead);
    plan.move(arriving, behind, {Place::output});
    plan.move(passing, behind, {Place::scratch});
  }
}

// The last member is in the shortest right halves. Each round that it joins halves its partners.
int max_partners(int size) {
  int partners = 0;
  int rounds = 0;
  int joined = 0;
  for (int distance = 1; distance < size; distance *= 2, ++rounds) {
    if (((size - 1) & distance) != 0) partners += distance >> joined++;
  }
  return std::max(partners, rounds);
}

}  // namespace tutti::algorithms
