// What a kernel is given must fit its memory, with the smallest slots and among many ranks.
#include <catch2/catch.hpp>

#include "algorithms/catalogue.hpp"
#include "lib/gpu/programs.hpp"
#include "tests/algorithms/lowered.hpp"
#include "transports/cuda_ipc/program.hpp"

namespace tutti {
namespace {

// The ranks of a host map each other, and have the least memory that the setting allows.
device::Topology smallest_topology(int size, int hosts, int own_rank) {
  constexpr size_t least_buffer_bytes = 4 << 10;
  device::Findings findings{.own_rank = own_rank,
                            .reaches = [=](int from, int to) { return from % hosts == to % hosts; },
                            .pools = std::vector<cuda::Address>(size)};
  for (int rank = 0; rank < size; ++rank) {
    findings.ranks.push_back(rank);
    findings.hosts.sites.push_back({rank % hosts});
    findings.cards.push_back({.process = uint64_t(rank),
                              .buffer_bytes = least_buffer_bytes,
                              .proxy_bytes = device::proxy_bytes_for(0, size, hosts == 1),
                              .may_map = 1});
    findings.places.push_back(rank / hosts);
    findings.host_places.push_back((size - 1 - rank % hosts) / hosts + 1);
  }
  return device::Topology(findings);
}

TEST_CASE("with the smallest slots every call has a tile, and its program fits an order") {
  const auto [size, hosts] =
      GENERATE(std::pair(2, 1), std::pair(24, 1), std::pair(24, 5), std::pair(100, 1),
               std::pair(100, 50), std::pair(192, 8), std::pair(500, 1), std::pair(512, 2),
               std::pair(512, 64), std::pair(512, 512), std::pair(2048, 32));
  const device::Topology topology = smallest_topology(size, hosts, GENERATE(0, 1));
  const cuda::Geometry& geometry = topology.geometry;
  for (const std::string_view name : algorithm_names()) {
    Settings settings;
    settings.algorithm = name;
    device::Programs programs(topology, settings);
    for (int kind = 1; kind <= int(Collective::scatter); ++kind) {
      const auto all = algorithms::catalogue(Collective(kind));
      if (name != "auto" && std::ranges::count(all, name, &Algorithm::name) == 0) continue;
      for (const size_t count : {1, 1 << 24}) {
        CAPTURE(size, hosts, name, kind, count);
        const Call call{.collective = Collective(kind), .dtype = TUTTI_COMPLEX128, .count = count};
        device::PreparedProgram prepared;
        try {
          prepared = programs.prepare({.call = call});
        } catch (const Failure& failure) {
          // The kernel's limit on the terms of a step is the only one.
          INFO(failure.what());
          CHECK(
              (failure.status() == TUTTI_UNSUPPORTED && size > cuda::max_terms && name != "auto"));
          continue;
        }
        const cuda::Program& sizes = *cuda::view_of(prepared.program.data()).sizes;
        CHECK(prepared.program.size() <= checker::order_room_bytes(size));
        CHECK(prepared.schedule.slice * prepared.schedule.partial_size * sizes.scratch_slots *
                  sizes.scratch_copies <=
              size_t{cuda::queue_slots} * geometry.slot_bytes);
      }
    }
  }
}

}  // namespace
}  // namespace tutti
