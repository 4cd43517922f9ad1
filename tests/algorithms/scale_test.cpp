// The cost model's choices over long links and among many ranks, and how their plans grow.
#include <tutti/transport.hpp>

#include <catch2/catch.hpp>
#include <random>
#include <set>

#include "algorithms/catalogue.hpp"
#include "algorithms/planner.hpp"
#include "tests/algorithms/checker.hpp"

namespace tutti {
namespace {

Cluster hosts_of(int hosts, int each, double delay = 0) {
  Cluster cluster{.delay = delay, .depth = depth_for(delay)};
  for (int rank = 0; rank < hosts * each; ++rank) cluster.sites.push_back({rank / each});
  return cluster;
}

std::string_view chosen_on(const Cluster& cluster, const Query& query) {
  return name_of(Planner(cluster).choose(query));
}

TEST_CASE("over long links a sum crosses the network once, until bandwidth costs more") {
  using enum Collective;
  CHECK(chosen_on(hosts_of(16, 1), {allreduce, 8}) == "doubling");
  CHECK(chosen_on(hosts_of(16, 1, 1e-3), {allreduce, 8}) == "one_shot");
  CHECK(chosen_on(hosts_of(16, 6), {allreduce, 8}) == "leaders");
  CHECK(chosen_on(hosts_of(16, 6, 1e-3), {allreduce, 8}) == "leaders_direct");
  CHECK(chosen_on(hosts_of(16, 6, 1e-3), {allreduce, 64 << 20}) == "lanes");
  CHECK(chosen_on(hosts_of(16, 1, 10e-3), {broadcast, 256 << 10}) == "one_shot");
  CHECK(chosen_on(hosts_of(16, 1, 10e-3), {alltoall, 128}) == "one_shot");
}

// The checker compares the sums of both choices with one order that is worked out apart from them.
TEST_CASE("the measured delay never changes the order of a sum") {
  std::mt19937 random(5);
  int changes = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    Cluster cluster =
        hosts_of(2 + static_cast<int>(random() % 11), 1 + static_cast<int>(random() % 4));
    if (random() % 3 == 0) cluster.sites.resize(cluster.sites.size() - 1);
    if (random() % 3 == 0) std::ranges::shuffle(cluster.sites, random);
    const Collective collective = std::array{Collective::allreduce, Collective::reduce,
                                             Collective::reduce_scatter}[random() % 3];
    const Query query{.collective = collective,
                      .bytes = size_t{1} << (random() % 30),
                      .rounds_partials = random() % 8 == 0};
    const Algorithm& near = Planner(cluster).choose(query);
    cluster.delay = 1e-4 * static_cast<double>(1 << (random() % 10));
    cluster.depth = depth_for(cluster.delay);
    const Planner planner(cluster);
    const Algorithm& far = planner.choose(query);
    if (&near == &far) continue;
    ++changes;
    CAPTURE(trial, near.name, far.name);
    REQUIRE(!query.rounds_partials);
    const algorithms::Layout layout(cluster);
    for (const Algorithm* algorithm : {&near, &far}) {
      checker::Job job{collective, 0, near.trait == Algorithm::ordered};
      for (int host = 0; !job.ordered && host < layout.hosts(); ++host) {
        const std::span<const int> ranks = layout.ranks_of(algorithms::host_tier, host);
        job.hosts.emplace_back(ranks.begin(), ranks.end());
      }
      for (int rank = 0; rank < layout.size; ++rank)
        job.plans.push_back(planner.plan(*algorithm, rank, 0));
      REQUIRE(checker::find_fault(job, {}).empty());
    }
  }
  CHECK(changes > 100);
}

TEST_CASE("among 32 to 128 ranks, steps, peers and memory grow as the chosen algorithm's should") {
  using enum Collective;
  const auto [hosts, each] = GENERATE(std::pair(4, 8), std::pair(16, 2), std::pair(8, 8),
                                      std::pair(4, 32), std::pair(16, 8));
  const Collective collective = GENERATE(allreduce, reduce_scatter, allgather, broadcast, reduce);
  const Cluster cluster = hosts_of(hosts, each, GENERATE(0, 10e-3));
  const Planner planner(cluster);
  for (size_t bytes = 8; bytes <= size_t{1} << 30; bytes *= 8) {
    const Algorithm& chosen = planner.choose({collective, bytes});
    CAPTURE(hosts, each, collective, cluster.delay, bytes, chosen.name);
    for (const int rank : {0, 1, hosts * each - 1}) {
      const Plan plan = planner.plan(chosen, rank, 0);
      std::set<int> remote;
      for (const Operand& operand : plan.operand_pool) {
        if (operand.place == Place::peer && operand.peer / each != rank / each)
          remote.insert(operand.peer);
      }
      CHECK(std::ssize(plan.steps) <= 2 * hosts * each);
      // Only a long delay pays for a link to every rank, or a reduce, which has no plan by hosts.
      if (cluster.delay == 0 && collective != reduce) {
        CHECK(std::ssize(remote) < hosts);
        CHECK(std::ssize(plan.steps) <= 2 * (hosts + each));
      }
      CHECK(plan.scratch_copies() * plan.scratch_slots * slice_bytes(plan.shape) <=
            window_bytes * cluster.depth);
    }
  }
}

}  // namespace
}  // namespace tutti
