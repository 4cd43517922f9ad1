// Runs the plans through the checker, and shows that the checker catches broken ones. Also tests
// the plans' rounds and traffic, and the cost model's choices.
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <catch2/catch.hpp>
#include <functional>
#include <map>
#include <random>
#include <set>

#include "algorithms/catalogue.hpp"
#include "algorithms/planner.hpp"
#include "tests/algorithms/lowered.hpp"

using namespace tutti;
using namespace tutti::checker;
using enum Collective;
using Catch::Contains;

namespace {

constexpr std::array collectives{barrier,   allreduce, reduce, broadcast, reduce_scatter,
                                 allgather, alltoall,  gather, scatter};
constexpr size_t kib = 1024;
constexpr size_t mib = kib * kib;

// Ranks are placed on the hosts round-robin.
Cluster interleaved(int size, int hosts = 1) {
  Cluster cluster;
  for (int rank = 0; rank < size; ++rank) cluster.sites.push_back({rank % hosts});
  return cluster;
}

Cluster random_cluster(std::mt19937& random, int most_ranks) {
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  const int hosts = 1 + below(7);
  Cluster cluster;
  cluster.sites.resize(1 + below(most_ranks));
  for (Site& site : cluster.sites) site = {below(1 + below(hosts)), below(3) - 1, below(3) - 1};
  return cluster;
}

const Algorithm& named(Collective collective, std::string_view name) {
  const auto table = algorithms::catalogue(collective);
  const auto found = std::ranges::find(table, name, &Algorithm::name);
  REQUIRE(found != table.end());
  return *found;
}

Job job_of(const Cluster& cluster, const Algorithm& algorithm, int root = 0) {
  const Planner planner(cluster);
  Job job{algorithm.collective, root, algorithm.trait == Algorithm::ordered};
  for (int rank = 0; rank < std::ssize(cluster.sites); ++rank) {
    job.plans.push_back(planner.plan(algorithm, rank, root));
  }
  const algorithms::Layout layout(cluster);
  for (int host = 0; algorithm.trait == Algorithm::by_host && host < layout.hosts(); ++host) {
    const std::span<const int> ranks = layout.ranks_of(algorithms::host_tier, host);
    job.hosts.emplace_back(ranks.begin(), ranks.end());
  }
  return job;
}

void check_plans(const Job& job, const Algorithm& algorithm, const Trial& trial) {
  const std::string fault = find_fault(job, trial);
  if (fault.empty()) return;
  FAIL(fmt::format("{}{} of collective {}, {} ranks, root {}, {} tiles, in place {}, uneven {}: {}",
                   job.kernel_steps.empty() ? "" : "lowered ", algorithm.name,
                   static_cast<int>(job.collective), job.plans.size(), job.root, trial.tiles,
                   trial.in_place, trial.uneven, fault));
}

bool has_root(Collective collective) {
  return collective == reduce || collective == broadcast || collective == gather ||
         collective == scatter;
}

void check_all_plans(const Cluster& cluster) {
  const int size = static_cast<int>(cluster.sites.size());
  for (const Collective collective : collectives) {
    const auto roots = has_root(collective) ? std::set{0, size / 3, size - 1} : std::set{0};
    for (const Algorithm& algorithm : algorithms::catalogue(collective)) {
      for (const int root : roots) {
        const Job job = job_of(cluster, algorithm, root);
        // Enough tiles to fill the pipeline and then a link's queue.
        const int many = std::ranges::max(job.plans, {}, &Plan::stages).stages + 4;
        for (const int tiles : {1, 2, many}) {
          for (const bool in_place : {false, true}) check_plans(job, algorithm, {tiles, in_place});
        }
        const Job on_kernels = lowered(job);
        check_plans(on_kernels, algorithm, {many, size % 2 == 1});
        if (collective == alltoall && algorithm.trait != Algorithm::pairwise) continue;
        check_plans(job, algorithm, {many, size % 2 == 0, mib + size + root});
        check_plans(on_kernels, algorithm, {many, size % 2 == 0, mib + size + root, size % 3 == 0});
      }
    }
  }
  SUCCEED();
}

// How many blocks each rank sends to each other rank, for one tile. A block of partial sums counts
// `ratio` times.
std::map<std::pair<int, int>, int> traffic_of(const Job& job, int ratio = 1) {
  std::map<std::pair<int, int>, int> blocks;
  for (int rank = 0; rank < std::ssize(job.plans); ++rank) {
    const Plan& plan = job.plans[rank];
    for (const Step& step : plan.steps) {
      for (const Operand& to : plan.destinations(step)) {
        if (to.place != Place::peer) continue;
        blocks[{rank, to.peer}] += static_cast<int>(step.blocks.count) * (to.partial ? ratio : 1);
      }
    }
  }
  return blocks;
}

// The fraction of the buffer that the busiest host sends to others.
double most_sent_by_a_host(const Cluster& cluster, const Job& job, int ratio = 1) {
  std::map<int, int> sent;
  int most = 0;
  for (const auto& [ends, blocks] : traffic_of(job, ratio)) {
    const int host = cluster.sites[ends.first].host;
    if (host != cluster.sites[ends.second].host) most = std::max(most, sent[host] += blocks);
  }
  return static_cast<double>(most) / job.plans[0].shape.blocks;
}

std::span<Operand> operands(Plan& plan, Run run) {
  return std::span(plan.operand_pool).subspan(run.first, run.count);
}

}  // namespace

TEST_CASE("every plan is right for 1 to 12 ranks") {
  for (int size = 1; size <= 12; ++size) check_all_plans(interleaved(size));
}

TEST_CASE("every plan is right on small random topologies") {
  std::mt19937 random(1);
  for (int i = 0; i < 25; ++i) check_all_plans(random_cluster(random, 10));
}

#ifdef TUTTI_HEAVY_TESTS

TEST_CASE("every plan is right for 13 to 64 ranks", "[heavy]") {
  for (int size = 13; size <= 64; ++size) check_all_plans(interleaved(size));
}

TEST_CASE("every plan is right for some larger sizes", "[heavy]") {
  check_all_plans(interleaved(100, 7));
  check_all_plans(interleaved(129));
}

TEST_CASE("every plan is right on larger random topologies", "[heavy]") {
  std::mt19937 random(2);
  for (int i = 0; i < 40; ++i) check_all_plans(random_cluster(random, 40));
}

TEST_CASE("the logarithmic and hierarchical plans are right for 4096 ranks", "[heavy]") {
  const Cluster cluster = interleaved(4096, 64);
  for (const Collective collective : collectives) {
    for (const Algorithm& algorithm : algorithms::catalogue(collective)) {
      if (algorithm.family == "direct" || algorithm.family == "ring") continue;
      // An alltoall's plans for that many would take gigabytes.
      const Job job = job_of(collective == alltoall ? interleaved(512, 64) : cluster, algorithm,
                             has_root(collective) ? 1234 : 0);
      check_plans(job, algorithm, {job.plans[0].shape.blocks > 2 ? 1 : 24, true});
    }
  }
  SUCCEED();
}

#endif

TEST_CASE("no rank leaves a barrier before all have entered") {
  for (const Algorithm& algorithm : algorithms::catalogue(barrier)) {
    CHECK(job_of(interleaved(1), algorithm).plans[0].steps.empty());
    for (int size = 2; size <= 17; ++size) {
      const Job job = job_of(interleaved(size, 1 + size % 4), algorithm);
      for (int absent = 0; absent < size; ++absent) REQUIRE(finishers_without(job, absent) == 0);
    }
  }
  CHECK(finishers_without(job_of(interleaved(4), named(broadcast, "one_shot")), 3) == 3);
}

TEST_CASE("the checker catches plans that are broken on purpose") {
  // Applies `damage` to the allreduce plan of each of 4 ranks, and returns what the checker finds.
  const auto fault = [](std::string_view name, const Trial& trial,
                        const std::function<void(Plan&, int)>& damage) {
    Job job = job_of(interleaved(4, 2), named(allreduce, name));
    REQUIRE(find_fault(job, trial).empty());
    for (int rank = 0; rank < 4; ++rank) damage(job.plans[rank], rank);
    return find_fault(job, trial);
  };
  const auto leave_out_a_term = [](Plan& plan, int) { --plan.steps[1].sources.count; };
  const auto add_another_block = [](Plan& plan, int) {
    plan.block_pool[plan.steps[0].blocks.first] = 0;
  };
  const auto add_own_term_twice = [](Plan& plan, int) {
    operands(plan, plan.steps[1].sources)[0] = operands(plan, plan.steps[1].sources)[1] = {};
  };
  const auto reorder_terms = [](Plan& plan, int) {
    std::swap(operands(plan, plan.steps[1].sources)[1], operands(plan, plan.steps[1].sources)[2]);
  };
  const auto reorder_on_one_rank = [](Plan& plan, int rank) {
    if (rank == 0) std::ranges::reverse(operands(plan, plan.steps[1].sources));
  };
  const auto receive_first = [](Plan& plan, int) { std::swap(plan.steps[0], plan.steps[1]); };
  const auto lag_beyond_the_link = [](Plan& plan, int) {
    plan.shape.window_blocks = 100;
    plan.steps[1].stage = 4;
    plan.stages = 5;
  };
  const auto narrow_the_window = [](Plan& plan, int) { plan.shape.window_blocks = 1; };
  const auto lend_in_place = [](Plan& plan, int) { plan.lends_input_in_place = true; };
  const auto share_scratch = [](Plan& plan, int) { plan.scratch_tiles = 1; };
  const auto forget_partial = [](Plan& plan, int) {
    for (Operand& operand : plan.operand_pool) operand.partial = false;
  };
  const auto stop_early = [](Plan& plan, int) { plan.steps.pop_back(); };
  const auto differ_in_shape = [](Plan& plan, int rank) { plan.shape.window_blocks += rank; };

  CHECK_THAT(fault("one_shot", {}, leave_out_a_term), Contains("wrong result"));
  CHECK_THAT(fault("one_shot", {}, add_own_term_twice), Contains("wrong result"));
  CHECK_THAT(fault("two_shot", {}, add_another_block), Contains("wrong result"));
  CHECK_THAT(fault("one_shot", {}, reorder_terms), Contains("not S(0, size)"));
  CHECK_THAT(fault("leaders", {}, reorder_on_one_rank), Contains("not host by host"));

  CHECK_THAT(fault("doubling", {}, receive_first), Contains("deadlock"));
  CHECK_THAT(fault("one_shot", {6}, lag_beyond_the_link), Contains("deadlock"));
  CHECK_THAT(fault("one_shot", {2}, narrow_the_window), Contains("deadlock"));
  CHECK_THAT(fault("one_shot", {1, true}, lend_in_place), Contains("wrong result"));
  CHECK_THAT(fault("lanes", {2}, share_scratch), Contains("wrong result"));
  CHECK_THAT(fault("ring", {}, forget_partial), Contains("partial flag"));
  CHECK_THAT(fault("ring", {}, stop_early), Contains("never"));
  CHECK_THAT(fault("ring", {}, differ_in_shape), Contains("shapes differ"));
}

TEST_CASE("the checker catches programs that are broken on purpose") {
  const auto fault = [](std::string_view name, const std::function<void(KernelStep&)>& damage) {
    Job job = lowered(job_of(interleaved(4), named(allreduce, name)));
    REQUIRE(find_fault(job, {2}).empty());
    for (std::vector<KernelStep>& steps : job.kernel_steps) damage(steps[0]);
    return find_fault(job, {2});
  };
  CHECK_THAT(fault("doubling", [](KernelStep& step) { step.group_steps = 2; }),
             Contains("deadlock"));
  CHECK_THAT(fault("ring", [](KernelStep& step) { step.lent = Place::output; }),
             Contains("before it is written"));
}

TEST_CASE("two ranks allreduce a small message in two steps") {
  const Planner planner(interleaved(2));
  CHECK(describe(planner.plan(planner.choose({allreduce, 8}), 1, 0)) ==
        "blocks: 1 in all, at most 1 in a message, 2 in flight and 0 in scratch\n"
        "stage 0, block 0: input -> rank 0\n"
        "stage 1, block 0: rank 0 + input -> output\n");
}

TEST_CASE("a butterfly allreduce moves neighbouring blocks, and a description shows them") {
  for (const Plan& plan : job_of(interleaved(13), named(allreduce, "butterfly")).plans) {
    CHECK(plan.lends_input_in_place);
    for (const Step& step : plan.steps) {
      const auto gap = [](int a, int b) { return b != a + 1; };
      REQUIRE(std::ranges::adjacent_find(plan.blocks(step), gap) == plan.blocks(step).end());
    }
  }
  CHECK_THAT(describe(job_of(interleaved(4), named(allreduce, "butterfly")).plans[0]),
             Contains("blocks 0-1: input + rank 1 -> scratch'"));
  CHECK_THAT(describe(job_of(interleaved(4), named(reduce_scatter, "butterfly")).plans[0]),
             Contains("blocks 1, 3: input -> rank 1"));
}

TEST_CASE("the plans for large messages send the least") {
  for (const int size : {2, 3, 7, 8, 12}) {
    for (const char* name : {"two_shot", "ring", "butterfly"}) {
      int blocks = 0;
      for (const auto& link : traffic_of(job_of(interleaved(size), named(allreduce, name)))) {
        blocks += link.second;
      }
      CHECK(blocks == 2 * (size - 1) * size);
    }
  }
}

TEST_CASE("rings and trees cross each boundary as seldom as possible") {
  std::mt19937 random(3);
  for (int i = 0; i < 30; ++i) {
    const Cluster cluster = random_cluster(random, 30);
    const int root = static_cast<int>(random() % cluster.sites.size());
    // Hosts, then NUMA nodes, then caches.
    for (int depth = 0; depth < 3; ++depth) {
      const auto place = [&](int rank) {
        const Site& site = cluster.sites[rank];
        return std::tuple(site.host, depth > 0 ? site.numa : 0, depth > 1 ? site.cache : 0);
      };
      const auto crossings = [&](Collective collective, const char* name) {
        const Job job = job_of(cluster, named(collective, name), has_root(collective) ? root : 0);
        return std::ranges::count_if(traffic_of(job), [&](const auto& link) {
          return place(link.first.first) != place(link.first.second);
        });
      };
      std::set<std::tuple<int, int, int>> places;
      for (int rank = 0; rank < std::ssize(cluster.sites); ++rank) places.insert(place(rank));
      const auto count = std::ssize(places);
      for (const Collective collective : {allreduce, reduce_scatter, allgather}) {
        CHECK(crossings(collective, "ring") == (count > 1 ? count : 0));
      }
      for (const char* name : {"binomial", "binary", "ring"}) {
        CHECK(crossings(broadcast, name) == count - 1);
        CHECK(crossings(reduce, name) == count - 1);
      }
      CHECK(crossings(allreduce, "binary") == 2 * (count - 1));
      CHECK(crossings(gather, "binomial") == count - 1);
    }
  }
}

TEST_CASE("a large allreduce makes each of H hosts send 2(H - 1)/H of the buffer") {
  for (const int hosts : {2, 3, 4, 8}) {
    for (const int size : {hosts, 2 * hosts, 2 * hosts + 1, 4 * hosts}) {
      CAPTURE(hosts, size);
      Cluster cluster = interleaved(size, hosts);
      // With more ranks on two cores, the CPUs would be the limit, and not the links.
      cluster.oversubscription = size <= 8 ? size / 2.0 : 1;
      const Algorithm& chosen = Planner(cluster).choose({allreduce, 32 * mib});
      CAPTURE(chosen.name);
      CHECK(most_sent_by_a_host(cluster, job_of(cluster, chosen)) ==
            Approx(2.0 * (hosts - 1) / hosts));
      CHECK(most_sent_by_a_host(cluster, job_of(cluster, named(allreduce, "double_tree"))) <= 2);
      CHECK(most_sent_by_a_host(cluster, job_of(cluster, named(broadcast, "relay"), 1)) == 1);
    }
  }
}

TEST_CASE("two ranks in shared memory use one shot while the buffer stays in the cache") {
  const Planner planner(interleaved(2));
  for (size_t bytes = 1; bytes <= 1024 * mib; bytes *= 2) {
    CAPTURE(bytes);
    CHECK(name_of(planner.choose({allreduce, bytes})) == (bytes <= mib ? "one_shot" : "two_shot"));
  }
}

TEST_CASE("on one host a shape has partial sums only if some rank's plan does") {
  for (int size = 1; size <= 6; ++size) {
    for (const Collective collective : collectives) {
      for (const Algorithm& algorithm : algorithms::catalogue(collective)) {
        const Job job = job_of(interleaved(size), algorithm);
        const bool found = std::ranges::any_of(job.plans, [](const Plan& plan) {
          return std::ranges::any_of(plan.operand_pool, &Operand::partial);
        });
        CAPTURE(size, algorithm.name, collective);
        CHECK(job.plans[0].shape.has_partials == found);
      }
    }
  }
}

TEST_CASE("the predicted time grows with the bytes that wider partial sums add on the wire") {
  using Case = std::tuple<Collective, const char*, int>;
  for (const auto& [collective, name, hosts] :
       {Case{allreduce, "ring", 8}, Case{allreduce, "ring", 2}, Case{allreduce, "butterfly", 8},
        Case{allreduce, "doubling", 8}, Case{allreduce, "two_shot", 8}, Case{allreduce, "lanes", 4},
        Case{allreduce, "lanes", 8}, Case{allreduce, "leaders", 4}, Case{reduce, "ring", 8},
        Case{reduce_scatter, "ring", 8}, Case{reduce_scatter, "butterfly", 8},
        Case{reduce_scatter, "lanes", 2}}) {
    Cluster cluster = interleaved(8, hosts);
    cluster.costs.network.bandwidth = 1e7;
    const Algorithm& algorithm = named(collective, name);
    for (const int ratio : {1, 2, 4}) {
      const Query query{.collective = collective, .bytes = 256 * mib, .partial_ratio = ratio};
      const double bytes =
          most_sent_by_a_host(cluster, job_of(cluster, algorithm), ratio) * 256 * mib;
      CAPTURE(collective, name, hosts, ratio);
      CHECK(Planner(cluster).predicted_seconds(algorithm, query) ==
            Approx(bytes / 1e7).epsilon(0.02));
    }
  }
}

TEST_CASE("wide partial sums make the planner choose a plan that has none") {
  const Planner planner(interleaved(64, 64));
  Query query{allreduce, 256 * kib};
  CHECK(name_of(planner.choose(query)) == "butterfly");
  query.partial_ratio = 4;
  CHECK(name_of(planner.choose(query)) == "two_shot");
}

TEST_CASE("oversubscribed ranks over TCP use the star algorithm") {
  Cluster cluster = interleaved(8);
  cluster.shared_memory = false;
  cluster.oversubscription = 4;
  CHECK(name_of(Planner(cluster).choose({allreduce, 8})) == "star");
  CHECK(name_of(Planner(cluster).choose({barrier})) == "star");
}

TEST_CASE("many hosts take logarithmic rounds for small reproducible sums") {
  const Planner planner(interleaved(1000, 1000));
  for (const Collective collective : {allreduce, reduce, reduce_scatter}) {
    const Algorithm& chosen = planner.choose({collective, 4000, false, true, "ring"});
    CHECK(chosen.trait == Algorithm::ordered);
    CHECK(planner.plan(chosen, 0, 0).steps.size() <= 2 * 10 + 1);
  }
}

TEST_CASE("the choice is the cheapest candidate that satisfies the query") {
  std::mt19937 random(4);
  const auto names = algorithm_names();
  CHECK(names.front() == "auto");
  for (int i = 0; i < 2000; ++i) {
    const Planner planner(random_cluster(random, 20));
    const Collective collective = collectives[random() % collectives.size()];
    const bool pairwise = collective >= alltoall && random() % 2 == 0;
    const Query query{collective, pairwise ? 0 : size_t{1} << (random() % 40), pairwise,
                      reduces(collective) && collective != barrier && random() % 2 == 0,
                      names[random() % names.size()]};
    const Algorithm& chosen = planner.choose(query);
    REQUIRE(chosen.collective == collective);
    REQUIRE((!query.pairwise || chosen.trait == Algorithm::pairwise));
    REQUIRE((!query.reproducible || chosen.trait == Algorithm::ordered));
    const double seconds = planner.predicted_seconds(chosen, query);
    for (const Algorithm* other : planner.candidates(query)) {
      // Between hosts, a sum in an order of its own has to win clearly.
      const double margin = reduces(collective) && other->trait == Algorithm::plain ? 1.25 : 1;
      REQUIRE(seconds <= margin * planner.predicted_seconds(*other, query) * (1 + 1e-8));
    }
  }
}

TEST_CASE("a forced algorithm is used where the collective has it") {
  const Planner planner(interleaved(8));
  const auto choice = [&](Collective collective, size_t bytes, std::string_view forced) {
    return name_of(planner.choose({.collective = collective, .bytes = bytes, .forced = forced}));
  };
  CHECK(choice(allreduce, 8, "ring") == "ring");
  CHECK(choice(allreduce, 8, "halving") == "doubling");
  CHECK(choice(allreduce, 64 * mib, "halving") == "butterfly");
  CHECK(choice(allreduce, 64 * mib, "tree") == "binary");
  CHECK(choice(allreduce, 64 * mib, "direct") == "two_shot");
  CHECK(choice(allgather, mib, "double_tree") == choice(allgather, mib, "auto"));
}

TEST_CASE("no message has more blocks than it can hold elements") {
  const Planner planner(interleaved(70000, 70));
  CHECK(name_of(planner.choose({.collective = gather, .bytes = mib, .forced = "tree"})) ==
        "one_shot");
}

TEST_CASE("every cost has a name of its own") {
  Costs costs;
  std::set<std::string_view> names;
  std::set<double*> values;
  for (const CostField& field : fields_of(costs)) {
    names.insert(field.name);
    values.insert(field.value);
  }
  CHECK(names.size() == sizeof(Costs) / sizeof(double));
  CHECK(values.size() == names.size());
}
