// The direct algorithms. Each rank sends to its neighbour first, so that no rank gets all at once.
#include "algorithms/direct.hpp"

namespace tutti::algorithms {
namespace {

void send_shares(Builder& plan, const Team& team) {
  for (int distance = 1; distance < team.size(); ++distance) {
    const TeamMember& peer = team[team.me + distance];
    plan.send(peer.share, peer.rank);
  }
}

void receive_shares(Builder& plan, const Team& team) {
  for (int distance = 1; distance < team.size(); ++distance) {
    const TeamMember& peer = team[team.me - distance];
    plan.receive(peer.share, peer.rank);
  }
}

}  // namespace

void direct_reduce_scatter(Builder& plan, const Team& team) {
  send_shares(plan, team);
  plan.next_stage();
  std::vector<Addend> addends;
  addends.reserve(team.members.size());
  for (const TeamMember& member : team.members) addends.push_back({member.rank, member.terms});
  plan.reduce(team[team.me].share, addends);
}

void direct_allgather(Builder& plan, const Team& team) {
  for (int distance = 1; distance < team.size(); ++distance) {
    plan.send(team[team.me].share, team[team.me + distance].rank);
  }
  plan.keep(team[team.me].share);
  plan.next_stage();
  receive_shares(plan, team);
}

void direct_gather(Builder& plan, const Team& team) {
  if (team.me != team.root) return plan.send(team[team.me].share, team[team.root].rank);
  plan.keep(team[team.me].share);
  plan.next_stage();
  receive_shares(plan, team);
}

void direct_scatter(Builder& plan, const Team& team) {
  if (team.me == team.root) return send_shares(plan, team);
  plan.receive(team[team.me].share, team[team.root].rank);
}

void direct_alltoall(Builder& plan, const Team& team) {
  send_shares(plan, team);
  plan.keep(team[team.me].share);
  plan.next_stage();
  receive_shares(plan, team);
}

// In turn t the members whose positions add up to t swap blocks. A block thus leaves before its
// replacement arrives, as it must in place.
void pairwise_alltoall(Builder& plan, const Team& team) {
  for (int turn = 0; turn < team.size() + pairwise_lookahead; ++turn) {
    if (turn < team.size()) {
      const TeamMember& peer = team[turn - team.me];
      if (peer.rank != plan.rank()) plan.send(peer.share, peer.rank);
    }
    if (turn >= pairwise_lookahead) {
      const TeamMember& peer = team[turn - pairwise_lookahead - team.me];
      if (peer.rank != plan.rank()) plan.receive(peer.share, peer.rank);
    }
  }
}

// A reduce-scatter in which everybody's share is everything.
void one_shot_allreduce(Builder& plan, Team team, Blocks blocks) {
  for (TeamMember& member : team.members) member.share = blocks;
  direct_reduce_scatter(plan, team);
}

void two_shot_allreduce(Builder& plan, const Team& team) {
  direct_reduce_scatter(plan, team);
  direct_allgather(plan, team);
}

}  // namespace tutti::algorithms
