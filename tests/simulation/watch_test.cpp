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

}  // namespace
}  // namespace tutti::simulation
