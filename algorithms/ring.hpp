// The ring: the least traffic, over one link in and one out, in a number of rounds that grows with
// the team. Each member must stand for one rank.
#pragma once

#include "algorithms/team.hpp"

namespace tutti::algorithms {

void ring_reduce_scatter(Builder& plan, const Team& ring);
void ring_allgather(Builder& plan, const Team& ring);
void ring_allreduce(Builder& plan, const Team& ring);

}  // namespace tutti::algorithms
