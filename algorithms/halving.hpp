// The algorithms in which partners are 1, 2, 4, ... positions apart: log2(size) rounds, rounded up,
// for a team of any size. Their sums have the order S(0, size) over the team.
#pragma once

#include "algorithms/team.hpp"

namespace tutti::algorithms {

// Recursive doubling: partners swap whole sums.
void doubling_allreduce(Builder& plan, const Team& team, Blocks blocks);
// Recursive halving: partners split their blocks, and each sums one half.
void butterfly_reduce_scatter(Builder& plan, const Team& team);
// Recursive halving, then the same messages backwards. Each member's share must be one block, and
// the shares are reassigned.
void butterfly_allreduce(Builder& plan, Team team);

void bruck_allgather(Builder& plan, const Team& team);
void bruck_alltoall(Builder& plan, const Team& team);

// The most partners that one member has in a doubling or a halving, over all its rounds.
int max_partners(int size);

}  // namespace tutti::algorithms
