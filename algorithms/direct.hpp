// The direct algorithms: each block goes straight to the ranks that need it, in one round. They
// add in the order of the team. All but the rooted ones send at one stage and receive at the next,
// so a tile is on its way while the one before is worked on.
#pragma once

#include "algorithms/team.hpp"

namespace tutti::algorithms {

// How many exchanges `pairwise_alltoall` starts before it finishes the first.
inline constexpr int pairwise_lookahead = 7;

void direct_reduce_scatter(Builder& plan, const Team& team);
void direct_allgather(Builder& plan, const Team& team);
void direct_gather(Builder& plan, const Team& team);
void direct_scatter(Builder& plan, const Team& team);
void direct_alltoall(Builder& plan, const Team& team);
// Keeps a few messages in flight, however large the team, so that each can be large.
void pairwise_alltoall(Builder& plan, const Team& team);

void one_shot_allreduce(Builder& plan, Team team, Blocks blocks);
void two_shot_allreduce(Builder& plan, const Team& team);

}  // namespace tutti::algorithms
