// Positions in imagined machines, and the cluster that the ranks' cards add up to.
#include "lib/topology/topology.hpp"

#include <catch2/catch.hpp>

#include "lib/control/roster.hpp"

namespace tutti {
namespace {

Topology imagine(const char* description) {
  setenv("HWLOC_SYNTHETIC", description, 1);
  Topology topology(Topology::Detail::cpus);
  unsetenv("HWLOC_SYNTHETIC");
  return topology;
}

CpuMask range(int first, int last) {
  CpuMask mask(last / 64 + 1);
  for (int cpu = first; cpu <= last; ++cpu) mask[cpu / 64] |= uint64_t{1} << cpu % 64;
  return mask;
}

TEST_CASE("a position is the node and the last cache that hold all of a rank's CPUs") {
  // 32 CPUs to a node, and 16 to a cache.
  const Topology topology = imagine("package:2 group:2 [numa] l3:2 l2:8 core:1 pu:2");
  for (int first = 0; first < 128; first += 3) {
    for (int last = first; last < 128; last += 5) {
      const auto holder = [&](int size) { return first / size == last / size ? first / size : -1; };
      CAPTURE(first, last);
      REQUIRE(topology.position_of(range(first, last)) == Position{holder(32), holder(16)});
    }
  }
  CHECK(topology.position_of({}) == Position());
  CHECK(topology.position_of(range(127, 128)) == Position());
  REQUIRE(topology.domains().size() == 8);
  CHECK(describe_cpus(topology.domains()[5].cpus) == "80-95");
}

TEST_CASE("memory that is further off is no rank's node") {
  const Topology topology = imagine("[numa] package:2 [numa] l3:1 pu:4");
  CHECK(topology.position_of(range(4, 7)).numa != topology.position_of(range(0, 3)).numa);
  CHECK(topology.position_of(range(3, 4)) == Position());
}

TEST_CASE("nodes may lie inside a cache, and a machine may have no cache") {
  CHECK(imagine("package:1 l3:1 group:2 [numa] pu:2").position_of(range(1, 2)) == Position{-1, 0});
  CHECK(imagine("package:2 [numa] pu:2").position_of(range(2, 3)) == Position{1, -1});
}

TEST_CASE("the cards make the cluster that plans are built for") {
  std::vector<Card> cards;
  for (int rank = 0; rank < 6; ++rank) {
    cards.push_back({.host = rank % 2 == 0 ? 70U : 30U,
                     .local_name = "name",
                     .transports = {"shm", "tcp"},
                     .numa = rank / 4,
                     .cache = rank / 2,
                     .machine = rank % 2U,
                     .cpus = {rank % 2 == 0 ? 3U : 1U << rank}});
  }
  const Cluster cluster = FlatRoster{.cards = cards}.unfold().cluster();
  for (int rank = 0; rank < 6; ++rank) {
    const Site& site = cluster.sites.at(rank);
    CHECK(std::array{site.host, site.numa, site.cache} == std::array{rank % 2, rank / 4, rank / 2});
  }
  CHECK(cluster.shared_memory);
  CHECK(cluster.oversubscription == 1.5);

  cards[4].user = 1;
  CHECK_FALSE(FlatRoster{.cards = cards}.unfold().cluster().shared_memory);
}

}  // namespace
}  // namespace tutti
