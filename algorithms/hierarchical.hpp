// Algorithms for several hosts, made of a direct one within each host and a flat one across them.
// Each block leaves a host, and enters it, at most once in each phase.
#pragma once

#include "algorithms/team.hpp"

namespace tutti::algorithms {

// For small messages, and for a broadcast, one leader speaks for each host.
void leaders_allreduce(Builder& plan, const Layout& layout, Blocks blocks);
// The leaders form a binomial tree, or a chain.
void leaders_broadcast(Builder& plan, const Layout& layout, Blocks blocks);
void relay_broadcast(Builder& plan, const Layout& layout, Blocks blocks);

// For large messages the ranks of a host share the work. Lane l is the team of the l-th rank of
// each host, where a host that is short of ranks counts round again.
void lanes_reduce_scatter(Builder& plan, const Layout& layout);
void lanes_allgather(Builder& plan, const Layout& layout);
// It uses only the lanes that every host can fill, each with a block for each host, so that every
// host sends the same however many ranks it has.
void lanes_allreduce(Builder& plan, const Layout& layout);

}  // namespace tutti::algorithms
