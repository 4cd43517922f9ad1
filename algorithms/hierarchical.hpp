// Algorithms for several hosts, made of a direct one within each host and a flat one across them.
// Each block leaves a host, and enters it, at most once in each phase.
#pragma once

#include "algorithms/team.hpp"

namespace tutti::algorithms {

// For small messages, and for a broadcast, one leader on each host talks to the other hosts.
// The leaders use recursive doubling in the first of these, and one round in the second.
void leaders_allreduce(Builder& plan, const Layout& layout, Blocks blocks);
void leaders_direct_allreduce(Builder& plan, const Layout& layout, Blocks blocks);
// The leaders form a binomial tree in the first of these, and a chain in the second.
void leaders_broadcast(Builder& plan, const Layout& layout, Blocks blocks);
void relay_broadcast(Builder& plan, const Layout& layout, Blocks blocks);

// For large messages the ranks of a host share the work. Cross team i has the i-th rank of each
// host, wrapping around on a host with fewer ranks. The `algorithm` setting calls these "lanes".
void two_level_reduce_scatter(Builder& plan, const Layout& layout);
void two_level_allgather(Builder& plan, const Layout& layout);
// Uses only the cross teams that every host can fill. Each has a block for each host, so every host
// sends the same amount however many ranks it has.
void two_level_allreduce(Builder& plan, const Layout& layout);
// The same with a butterfly across the hosts: fewer and longer messages, in more rounds.
void two_level_butterfly_allreduce(Builder& plan, const Layout& layout);

}  // namespace tutti::algorithms
