// Cases between a kernel and its host that random jobs meet too seldom.
#include <catch2/catch.hpp>

#include "lib/gpu/kernel_watch.hpp"
#include "tests/simulation/block.hpp"
#include "tests/simulation/machines.hpp"
#include "tests/simulation/network.hpp"

namespace tutti::simulation {
namespace {

// Otherwise the host would announce nothing of what the block has sent in between.
TEST_CASE("a block's waits for two orders look different to the host", "[gpu]") {
  cuda::State state{};
  cuda::Control control{.go = 1};
  device::ControlBlock host(control, {});
  cuda::Launch launch{.state = device::address_of(&state),
                      .control = device::address_of(&control),
                      .request = 1,
                      .takes_turns = true,
                      .may_yield = true};
  run_block(launch, 0, 1, 1, [] {});
  const device::BlockWait first{control.blocks[0].wait};
  host.give({.kind = cuda::Order::Kind::clear});
  launch.resumes = true;
  run_block(launch, 0, 1, 1, [] {});
  const device::BlockWait second{control.blocks[0].wait};

  REQUIRE(host.is_order_done());
  REQUIRE(first.reason() == second.reason());
  CHECK(first.bits != second.bits);
}

// The launch was made before a loss, when two processes still shared a GPU.
TEST_CASE("a kernel that yields is resumed at once if no peer announces its progress", "[gpu]") {
  Coverage coverage;
  World world(1, coverage);
  const Group group{2, {0, 1}};
  const Machines machines(world, group, false);
  device::Topology topology = machines.topology_of(0);
  topology.takes_turns = false;
  Network network(world, group.size, Network::Windows::none, 2);
  cuda::Control control{.yields = 1, .blocks = {{.wait = 1 << 8 | cuda::BlockStatus::peer}}};
  device::ControlBlock host(control, {});
  device::KernelWatch(host, network[0], topology).advance();
  CHECK(control.go == 1);
}

TEST_CASE("one block's beats do not confirm the wait of another", "[gpu]") {
  Coverage coverage;
  World world(1, coverage);
  const Group group{3, {0, 1, 2}};
  world.add_ranks(group.size);
  const Machines machines(world, group, false);
  const device::Topology topology = machines.topology_of(0);
  Network network(world, group.size, Network::Windows::none, 2);
  cuda::Control control{.go = 1};
  device::ControlBlock host(control, {});
  device::KernelWatch watch(host, network[0], topology);
  const auto look_later = [&] {
    world.now += 1 << 20;
    network[0].disarm();
    watch.advance();
  };
  control.blocks[0] = {.wait = 1 << 8 | cuda::BlockStatus::peer, .beats = 10};
  control.blocks[1] = {.wait = 2 << 8 | cuda::BlockStatus::peer, .beats = 1};
  for (const int peer : {1, 2}) network[0].request(device::proxy_link(peer));
  look_later();

  for (const int peer : {2, 1}) {
    network[peer].close();
    look_later();
    REQUIRE(watch.awaited_link().peer == peer);
    CHECK(!watch.confirms_wait());
  }
  control.blocks[0].beats += 2;
  CHECK(watch.confirms_wait());
}

}  // namespace
}  // namespace tutti::simulation
