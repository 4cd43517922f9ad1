// Each entry gives an algorithm's names, its shape, its price, its builder, and when it has partial
// sums. A shape reads {blocks, message_blocks, window_blocks, scratch_blocks}, and the tests prove
// it.
#include "algorithms/catalogue.hpp"

#include <algorithm>
#include <array>

#include "algorithms/direct.hpp"
#include "algorithms/halving.hpp"
#include "algorithms/hierarchical.hpp"
#include "algorithms/ring.hpp"
#include "algorithms/tree.hpp"

namespace tutti::algorithms {
namespace {

using enum Collective;
using enum Algorithm::Trait;
using enum Payload;

// The buffer as one block.
constexpr std::array whole{0};

// clang-format off

template <int Window, int Scratch = 0>
Shape one_block(const Layout&) { return {1, 1, Window, Scratch}; }
template <int Window>
Shape by_rank(const Layout& l) { return {l.size, 1, Window}; }
// Two tiles of every block are in flight.
Shape all_at_once(const Layout& l) { return {l.size, 1, 2 * l.size}; }
template <bool Scratch>
Shape by_halves(const Layout& l) {
  const int half = (l.size + 1) / 2;
  return {l.size, half, l.size, Scratch ? half : 0};
}
Shape by_subtrees(const Layout& l) {
  const int others = std::max(1, l.size - 1);
  return {l.size, others, others, others};
}
Shape by_cross_teams(const Layout& l) {
  const int blocks = l.smallest_host * l.hosts();
  return {blocks, l.hosts(), 2 * (blocks + l.hosts()), 2 * l.hosts()};
}
// The most blocks in the cross teams of any rank that shares its host with another.
int cross_blocks(const Layout& l) {
  const int fewest = std::max(2, l.smallest_host);
  return std::min(l.size, (l.largest_host + fewest - 1) / fewest * l.hosts());
}

// When a plan may have partial sums. Over hosts of one rank each, `lanes` is `two_shot`.
bool above_two_ranks(const Layout& l) { return l.size > 2; }
bool across_hosts(const Layout& l) { return l.size > 2 && l.hosts() > 1; }
bool across_shared_hosts(const Layout& l) { return l.hosts() > 1 && l.largest_host > 1; }
// In a binary tree over three ranks of one team, two are children of the third.
bool below_a_child(const Layout& l) {
  return l.size > 3 || (l.size == 3 && std::ranges::count(l.tiers, 3, &Tier::widest) == 0);
}

Team everyone(const Builder& p, const Layout& l) { return team_of(p, l.ranks); }
Team around_root(const Builder& p, const Layout& l) { return owned_by_root(everyone(p, l), whole); }
Team neighbours(const Builder& p, const Layout& l) { return team_of(p, l.order); }
Tree binomial(const Builder& p, const Layout& l) {
  return binomial_tree(p.rank(), tiers_of(l, p.rank(), p.root()));
}
Tree ordered_binomial(const Builder& p, const Layout& l) {
  return binomial_tree(p.rank(), std::array{everyone(p, l)});
}
Tree pipelined(const Builder& p, const Layout& l, int arity) {
  return pipelined_tree(p.rank(), tiers_of(l, p.rank(), p.root()), arity);
}

// One way round the ring.
Price ring_pass(const Model& m) { return (m.n - 1) * m.ring().exchange(1, 1 / m.n); }
Price summing_ring_pass(const Model& m) {
  return (m.n - 1) * m.ring().exchange(1, m.ring().width(m.layout.size - 1) / m.n);
}
Price halves(const Model& m) { return m.all().doubling(1 - 1 / m.n); }
// The first round sends half of the input, and the others send partial sums.
Price summing_halves(const Model& m) {
  return m.all().doubling(1 - 1 / m.n + (m.ratio - 1) * (0.5 - 1 / m.n));
}
// The bytes of log n successive messages of a reduction, each of the whole buffer.
double log_sums(const TeamModel& s) { return s.rounds() * s.width(s.rounds()); }
Price ordered_sum(const Model& m) { return m.all().binomial(m.all().width(m.all().rounds())); }
Price cross_reduce_scatter(const Model& m, int teams) {
  const TeamModel cross = m.across(teams);
  return m.local().exchange(1.0 / teams) + cross.exchange(cross.width(1) / teams / m.layout.hosts());
}
Price cross_allgather(const Model& m, int teams) {
  return m.across(teams).allgather(1.0 / teams / m.layout.hosts()) + m.local().allgather(1.0 / teams);
}

constexpr std::array allreduces{
  Algorithm{allreduce, "one_shot", "direct", ordered, one_block<2>,
    [](const Model& m) { return m.all().allgather(1) + m.add(1); },
    [](Builder& p, const Layout& l) { one_shot_allreduce(p, everyone(p, l), whole); }},
  Algorithm{allreduce, "star", "direct", ordered, one_block<3>,
    [](const Model& m) { return m.all().gather(1) + m.add(1) + m.all().broadcast(1); },
    [](Builder& p, const Layout& l) { two_shot_allreduce(p, around_root(p, l)); }},
  Algorithm{allreduce, "doubling", "halving", ordered, one_block<2, 1>,
    [](const Model& m) {
      return m.in_lockstep(m.all().doubling(log_sums(m.all()))) + m.add(m.all().rounds());
    },
    [](Builder& p, const Layout& l) { doubling_allreduce(p, everyone(p, l), whole); },
    above_two_ranks},
  Algorithm{allreduce, "binomial", "tree", plain, one_block<2, 1>,
    [](const Model& m) {
      return m.in_lockstep(m.binomial(sums) + m.binomial(elements)) + m.add(m.all().rounds());
    },
    [](Builder& p, const Layout& l) { tree_allreduce(p, binomial(p, l), whole); },
    above_two_ranks},
  Algorithm{allreduce, "leaders", "hierarchical", by_host, one_block<3, 1>,
    [](const Model& m) {
      return m.local().gather(1) + m.in_lockstep(m.across().doubling(log_sums(m.across()))) +
             m.add(1 + m.across().rounds()) + m.local().broadcast(1);
    },
    [](Builder& p, const Layout& l) { leaders_allreduce(p, l, whole); },
    across_hosts},
  Algorithm{allreduce, "leaders_direct", "hierarchical", by_host, one_block<5, 2>,
    [](const Model& m) {
      return m.local().gather(1) + m.across().allgather(m.across().width(1)) + m.add(2) + m.local().broadcast(1);
    },
    [](Builder& p, const Layout& l) { leaders_direct_allreduce(p, l, whole); },
    across_shared_hosts},
  // The entries above also serve as barriers.
  Algorithm{allreduce, "ordered_tree", "ordered_tree", ordered, one_block<2, 1>,
    [](const Model& m) {
      return m.in_lockstep(ordered_sum(m) + m.all().binomial(1)) + m.add(m.all().rounds());
    },
    [](Builder& p, const Layout& l) { tree_allreduce(p, ordered_binomial(p, l), whole); },
    above_two_ranks},
  Algorithm{allreduce, "two_shot", "direct", ordered, all_at_once,
    [](const Model& m) {
      // The sum is read again to be shared, which the wire or the waits for memory would hide.
      const Price reread = m.copy(m.stays_in_cache() ? 1 / m.n : 0);
      return m.all().exchange(1 / m.n) + m.add(1 / m.n) + reread + m.all().allgather(1 / m.n);
    },
    [](Builder& p, const Layout& l) { two_shot_allreduce(p, everyone(p, l)); }},
  Algorithm{allreduce, "butterfly", "halving", ordered, by_halves<true>,
    [](const Model& m) { return m.in_lockstep(summing_halves(m) + halves(m)) + m.add(1); },
    [](Builder& p, const Layout& l) { butterfly_allreduce(p, everyone(p, l)); },
    above_two_ranks},
  Algorithm{allreduce, "ring", "ring", plain, by_rank<3>,
    [](const Model& m) { return m.in_lockstep(summing_ring_pass(m) + ring_pass(m), 2) + m.add(1); },
    [](Builder& p, const Layout& l) { ring_allreduce(p, neighbours(p, l)); },
    above_two_ranks},
  Algorithm{allreduce, "binary", "tree", plain, one_block<4>,
    [](const Model& m) { return m.pipeline(sums, 2) + m.pipeline(elements, 2) + m.add(1); },
    [](Builder& p, const Layout& l) { tree_allreduce(p, pipelined(p, l, 2), whole); },
    below_a_child},
  Algorithm{allreduce, "double_tree", "double_tree", plain,
    [](const Layout&) { return Shape{2, 1, 8}; },
    [](const Model& m) { return m.pipeline(sums, 2, 2) + m.pipeline(elements, 2, 2) + m.add(1); },
    double_tree_allreduce, below_a_child},
  Algorithm{allreduce, "lanes", "hierarchical", by_host, by_cross_teams,
    [](const Model& m) {
      return cross_reduce_scatter(m, m.layout.smallest_host) + m.add(1) + cross_allgather(m, m.layout.smallest_host);
    },
    two_level_allreduce, across_shared_hosts},
  Algorithm{allreduce, "lanes_butterfly", "hierarchical", by_host, by_cross_teams,
    [](const Model& m) {
      const int teams = m.layout.smallest_host;
      const double share = (1 - 1.0 / m.layout.hosts()) / teams;
      const Price across = m.across(teams).doubling(m.ratio * share) + m.across(teams).doubling(share);
      return m.local().exchange(1.0 / teams) + m.in_lockstep(across) + m.add(1) + m.local().allgather(1.0 / teams);
    },
    two_level_butterfly_allreduce, across_hosts},
};

constexpr auto barriers = [] {
  std::array<Algorithm, 6> entries{};
  std::copy_n(allreduces.begin(), entries.size(), entries.begin());
  for (Algorithm& entry : entries) entry.collective = barrier;
  return entries;
}();

constexpr std::array reductions{
  Algorithm{reduce, "one_shot", "direct", ordered, one_block<1>,
    [](const Model& m) { return m.all().gather(1) + m.add(1); },
    [](Builder& p, const Layout& l) { direct_reduce_scatter(p, around_root(p, l)); }},
  Algorithm{reduce, "two_shot", "direct", ordered, all_at_once,
    [](const Model& m) { return m.all().exchange(1 / m.n) + m.add(1 / m.n) + m.all().gather(1 / m.n); },
    [](Builder& p, const Layout& l) {
      const Team team = everyone(p, l);
      direct_reduce_scatter(p, team);
      direct_gather(p, team);
    }},
  Algorithm{reduce, "binomial", "tree", plain, one_block<1, 1>,
    [](const Model& m) { return m.binomial(sums) + m.add(m.all().rounds()); },
    [](Builder& p, const Layout& l) { tree_reduce(p, binomial(p, l), whole); },
    above_two_ranks},
  Algorithm{reduce, "ordered_tree", "ordered_tree", ordered, one_block<1, 1>,
    [](const Model& m) { return ordered_sum(m) + m.add(m.all().rounds()); },
    [](Builder& p, const Layout& l) { tree_reduce(p, ordered_binomial(p, l), whole); },
    above_two_ranks},
  Algorithm{reduce, "binary", "tree", plain, one_block<1>,
    [](const Model& m) { return m.pipeline(sums, 2) + m.add(1); },
    [](Builder& p, const Layout& l) { tree_reduce(p, pipelined(p, l, 2), whole); },
    below_a_child},
  Algorithm{reduce, "ring", "ring", plain, one_block<1>,
    [](const Model& m) { return m.pipeline(sums, 1) + m.add(1); },
    [](Builder& p, const Layout& l) { tree_reduce(p, pipelined(p, l, 1), whole); },
    above_two_ranks},
};

constexpr std::array broadcasts{
  Algorithm{broadcast, "one_shot", "direct", plain, one_block<1>,
    [](const Model& m) { return m.all().broadcast(1); },
    [](Builder& p, const Layout& l) { direct_allgather(p, around_root(p, l)); }},
  Algorithm{broadcast, "binomial", "tree", plain, one_block<1>,
    [](const Model& m) { return m.binomial(elements); },
    [](Builder& p, const Layout& l) { tree_broadcast(p, binomial(p, l), whole); }},
  Algorithm{broadcast, "binary", "tree", plain, one_block<1>,
    [](const Model& m) { return m.pipeline(elements, 2); },
    [](Builder& p, const Layout& l) { tree_broadcast(p, pipelined(p, l, 2), whole); }},
  Algorithm{broadcast, "ring", "ring", plain, one_block<1>,
    [](const Model& m) { return m.pipeline(elements, 1); },
    [](Builder& p, const Layout& l) { tree_broadcast(p, pipelined(p, l, 1), whole); }},
  Algorithm{broadcast, "leaders", "hierarchical", plain, one_block<1>,
    [](const Model& m) { return m.across().binomial(1) + m.local().broadcast(1); },
    [](Builder& p, const Layout& l) { leaders_broadcast(p, l, whole); }},
  Algorithm{broadcast, "relay", "hierarchical", plain, one_block<1>,
    [](const Model& m) { return m.across().pipeline(1, 1) + m.local().broadcast(1); },
    [](Builder& p, const Layout& l) { relay_broadcast(p, l, whole); }},
};

constexpr std::array reduce_scatters{
  Algorithm{reduce_scatter, "one_shot", "direct", ordered, all_at_once,
    [](const Model& m) { return m.all().exchange(1 / m.n) + m.add(1 / m.n); },
    [](Builder& p, const Layout& l) { direct_reduce_scatter(p, everyone(p, l)); }},
  Algorithm{reduce_scatter, "butterfly", "halving", ordered, by_halves<true>,
    [](const Model& m) { return m.in_lockstep(summing_halves(m)) + m.add(1) + m.copy(1); },
    [](Builder& p, const Layout& l) { butterfly_reduce_scatter(p, everyone(p, l)); },
    above_two_ranks},
  Algorithm{reduce_scatter, "ring", "ring", plain, by_rank<2>,
    [](const Model& m) { return m.in_lockstep(summing_ring_pass(m)) + m.add(1); },
    [](Builder& p, const Layout& l) { ring_reduce_scatter(p, neighbours(p, l)); },
    above_two_ranks},
  Algorithm{reduce_scatter, "lanes", "hierarchical", by_host,
    [](const Layout& l) { return Shape{l.size, cross_blocks(l), 2 * l.size, 2 * cross_blocks(l)}; },
    [](const Model& m) { return cross_reduce_scatter(m, m.layout.largest_host) + m.add(1) + m.copy(1); },
    two_level_reduce_scatter, across_shared_hosts},
};

constexpr std::array allgathers{
  Algorithm{allgather, "one_shot", "direct", plain, by_rank<2>,
    [](const Model& m) { return m.all().allgather(1 / m.n); },
    [](Builder& p, const Layout& l) { direct_allgather(p, everyone(p, l)); }},
  Algorithm{allgather, "bruck", "halving", plain, by_halves<false>,
    [](const Model& m) {
      const int rounds = std::max(1, m.all().rounds());
      return m.in_lockstep(rounds * m.all().exchange(1, (1 - 1 / m.n) / rounds)) + m.copy(1);
    },
    [](Builder& p, const Layout& l) { bruck_allgather(p, neighbours(p, l)); }},
  Algorithm{allgather, "ring", "ring", plain, by_rank<2>,
    [](const Model& m) { return m.in_lockstep(ring_pass(m)); },
    [](Builder& p, const Layout& l) { ring_allgather(p, neighbours(p, l)); }},
  Algorithm{allgather, "lanes", "hierarchical", plain,
    [](const Layout& l) { return Shape{l.size, cross_blocks(l), 2 * (cross_blocks(l) + 1)}; },
    [](const Model& m) { return cross_allgather(m, m.layout.largest_host) + m.copy(1); },
    two_level_allgather},
};

constexpr std::array alltoalls{
  Algorithm{alltoall, "one_shot", "direct", pairwise, all_at_once,
    [](const Model& m) { return m.all().exchange(1 / m.n); },
    [](Builder& p, const Layout& l) { direct_alltoall(p, everyone(p, l)); }},
  Algorithm{alltoall, "pairwise", "direct", pairwise, by_rank<pairwise_lookahead + 1>,
    [](const Model& m) {
      const double rounds = std::max(1.0, (m.n - 1) / pairwise_lookahead);
      return m.in_lockstep(rounds * m.all().exchange((m.n - 1) / rounds, 1 / m.n));
    },
    [](Builder& p, const Layout& l) { pairwise_alltoall(p, everyone(p, l)); }},
  Algorithm{alltoall, "bruck", "halving", plain,
    [](const Layout& l) { return Shape{l.size, (l.size + 1) / 2, l.size, l.size}; },
    [](const Model& m) {
      return m.in_lockstep(m.all().rounds() * (m.all().exchange(2, 0.25) + m.copy(1)));
    },
    [](Builder& p, const Layout& l) { bruck_alltoall(p, everyone(p, l)); }},
};

constexpr std::array gathers{
  Algorithm{gather, "one_shot", "direct", pairwise, by_rank<1>,
    [](const Model& m) { return m.all().gather(1 / m.n); },
    [](Builder& p, const Layout& l) { direct_gather(p, everyone(p, l)); }},
  Algorithm{gather, "binomial", "tree", plain, by_subtrees,
    [](const Model& m) { return m.binomial_gather(); },
    [](Builder& p, const Layout& l) { tree_gather(p, binomial(p, l)); }},
};

constexpr std::array scatters{
  Algorithm{scatter, "one_shot", "direct", pairwise, by_rank<1>,
    [](const Model& m) { return m.all().scatter(1 / m.n); },
    [](Builder& p, const Layout& l) { direct_scatter(p, everyone(p, l)); }},
  Algorithm{scatter, "binomial", "tree", plain, by_subtrees,
    [](const Model& m) { return m.binomial_gather(); },
    [](Builder& p, const Layout& l) { tree_scatter(p, binomial(p, l)); }},
};

// clang-format on

// In the order of Collective.
constexpr std::array<std::span<const Algorithm>, 9> tables{barriers,   allreduces,      reductions,
                                                           broadcasts, reduce_scatters, allgathers,
                                                           alltoalls,  gathers,         scatters};

}  // namespace

std::span<const Algorithm> catalogue(Collective collective) {
  return tables[static_cast<size_t>(collective)];
}

}  // namespace tutti::algorithms
