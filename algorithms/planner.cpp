// Picks an algorithm from the catalogue, and runs its builder.
#include "algorithms/planner.hpp"

#include <array>
#include <numeric>
#include <utility>

#include "algorithms/direct.hpp"

namespace tutti {

struct Algorithm {
  Collective collective;
  std::string_view name;
};

namespace {

using enum Collective;
constexpr std::array<Algorithm, 10> catalogue{{{barrier, "one_shot"},
                                               {allreduce, "one_shot"},
                                               {reduce, "one_shot"},
                                               {broadcast, "one_shot"},
                                               {reduce_scatter, "one_shot"},
                                               {allgather, "one_shot"},
                                               {alltoall, "one_shot"},
                                               {gather, "one_shot"},
                                               {scatter, "one_shot"},
                                               {allreduce, "two_shot"}}};

}  // namespace

std::span<const std::string_view> algorithm_names() {
  static constexpr std::string_view names[] = {"auto",     "direct",      "one_shot",
                                               "two_shot", "ring",        "tree",
                                               "halving",  "double_tree", "hierarchical"};
  return names;
}

std::string_view name_of(const Algorithm& algorithm) { return algorithm.name; }

Planner::Planner(Cluster cluster) : cluster_(std::move(cluster)) {}

const Algorithm& Planner::choose(const Demand& demand) const {
  const bool large =
      demand.forced == "two_shot" || (demand.forced != "one_shot" && demand.bytes > 32768);
  if (demand.collective == allreduce && large) return catalogue.back();
  return catalogue[static_cast<size_t>(demand.collective)];
}

Plan Planner::plan(const Algorithm& algorithm, int rank, int root) const {
  using namespace algorithms;
  const int n = static_cast<int>(cluster_.sites.size());
  const bool two_shot = &algorithm == &catalogue.back();
  const bool whole = algorithm.collective <= broadcast && !two_shot;
  std::vector<int> ranks(n);
  std::iota(ranks.begin(), ranks.end(), 0);
  Builder plan(algorithm.collective, whole ? Shape{1, 1, 2} : Shape{n, 1, 2 * n}, n, rank, root);
  const Team team = team_of(plan, ranks);
  const Blocks block{ranks.data(), 1};
  switch (algorithm.collective) {
    case barrier:
    case allreduce:
      two_shot ? two_shot_allreduce(plan, team) : one_shot_allreduce(plan, team, block);
      break;
    case reduce:
      direct_reduce_scatter(plan, owned_by_root(team, block));
      break;
    case broadcast:
      direct_allgather(plan, owned_by_root(team, block));
      break;
    case reduce_scatter:
      direct_reduce_scatter(plan, team);
      break;
    case allgather:
      direct_allgather(plan, team);
      break;
    case alltoall:
      direct_alltoall(plan, team);
      break;
    case gather:
      direct_gather(plan, team);
      break;
    case scatter:
      direct_scatter(plan, team);
      break;
  }
  return std::move(plan).finish();
}

}  // namespace tutti
