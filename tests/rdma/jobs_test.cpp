// Whole jobs over the module that the variable TRANSPORT_UNDER_TEST names. They are small, since
// they also run on emulated devices.
#include <sys/mman.h>

#include <algorithm>
#include <catch2/catch.hpp>
#include <cstdlib>

#include "tests/rdma/counters.hpp"
#include "tests/support/messages.hpp"
#include "tests/transports/outputs.hpp"

namespace tutti::testing {
namespace {

std::string transport() {
  const char* name = std::getenv("TRANSPORT_UNDER_TEST");
  REQUIRE(name != nullptr);
  return name;
}

TEST_CASE("the data goes through the module, though tcp is allowed", "[.job]") {
  const std::optional before = packets_received(1);
  Job job(on_both_devices(transport() + ",tcp"), [](Rank& me) {
    for (const size_t size : {size_t{0}, size_t{9}, size_t{20'000}, mebi + 1}) {
      const Message message{1 - me.rank, size, size, 1, Memory::fenced};
      me.rank == 0 ? send(me, message) : receive(me, message);
    }
    check(me, {.count = mebi / sizeof(float)}, {.in = Memory::mapped, .out = Memory::mapped});
  });
  job.finish();
  CHECK(transport_used(job, 0, 1) == transport());
  CHECK(lines_with(job, 0, "warn").empty());
  if (before) CHECK(packets_received(1).value() - *before >= 2 * mebi / packet_bytes);
}

TEST_CASE("one communicator mixes shared memory and the module", "[.job]") {
  JobOptions options = on_both_devices("shm," + transport(), 3, {{"algorithm", "direct"}});
  options.before_init = [usual = options.before_init, name = transport()](Rank& me) {
    usual(me);
    if (me.rank == 1) me.settings["transports"] = name;
  };
  const std::optional before = packets_received(1);
  Job job(options, [](Rank& me) {
    for (const Operation operation :
         {Operation::allgather, Operation::allreduce, Operation::alltoall}) {
      check(me, {operation, 7});
      check(me, {operation, 100'000}, {.in_place = true});
    }
  });
  job.finish();
  CHECK(transport_used(job, 0, 2) == "shm");
  CHECK(transport_used(job, 0, 1) == transport());
  CHECK(transport_used(job, 2, 1) == transport());
  if (before) CHECK(packets_received(1).value() - *before >= 1'600'000 / packet_bytes);
}

// A verbs link returns a block of its own. While a rank is late, its peers' arenas fill up.
TEST_CASE("a step sends over shared memory before and after verbs", "[.verbs]") {
  JobOptions options = on_both_devices("shm,verbs", 4, {{"algorithm", "direct"}});
  options.before_init = [usual = options.before_init](Rank& me) {
    usual(me);
    if (me.rank == 3) me.settings["transports"] = "verbs";
  };
  run(options, [](Rank& me) {
    for (uint64_t late = 0; late < 3; ++late) {
      if (me.rank == int(late)) sleep_for(700ms);
      check(me, {.operation = Operation::allgather, .count = 200'000, .seed = late});
    }
  });
}

TEST_CASE("a peer that is killed in mid-transfer is named", "[.job]") {
  Job job(on_both_devices(transport(), 3, patient),
          [](Rank& me) { RANK_BLAMES(keep_reducing(me), 1); });
  job.await("under way", 3);
  job.kill(1);
  job.finish();
}

TEST_CASE("a peer that is killed while its link is idle is named", "[.job]") {
  Job job(on_both_devices(transport(), 2, patient), [](Rank& me) {
    RANK_OK(barrier(me));
    me.signal("linked");
    if (me.rank == 1) sleep_until_killed();
    RANK_BLAMES(barrier(me), 1);
  });
  job.await("linked", 2);
  job.kill(1);
  job.finish();
}

TEST_CASE("a mismatch shows both calls, and nothing is written outside the buffers", "[.job]") {
  run(on_both_devices(transport(), 2, patient), [](Rank& me) {
    check(me, {.count = 10});
    const Call call{.count = me.rank == 0 ? size_t{10'000} : 200'000};
    RANK_FAILS(attempt(me, call, {.in = Memory::fenced, .out = Memory::fenced}), TUTTI_MISMATCH,
               "call 2 differs", "allreduce(10000 x float32", "allreduce(200000 x float32");
  });
}

TEST_CASE("a low limit on locked memory is named, if it matters, and the job goes on", "[.job]") {
  const bool over_rdma = packets_received(0).has_value();
  Job job(with_locked_memory_limit(transport() + ",tcp", 64 << 10),
          [](Rank& me) { check(me, {.count = 50'000}); });
  job.finish();
  INFO(job.output(0));
  CHECK(transport_used(job, 0, 1) == (over_rdma ? "tcp" : transport()));
  const std::vector<std::string> warnings = lines_with(job, 0, "warning: ");
  REQUIRE(warnings.size() == (over_rdma ? 1 : 0));
  if (over_rdma) CHECK_THAT(warnings[0], Catch::Contains("64 KiB (ulimit -l)"));
}

TEST_CASE("after an abort in mid-transfer nothing reaches the buffer", "[.job]") {
  run(on_both_devices(transport(), 2, patient + Settings{{"verbs_pin", "1"}}), [](Rank& me) {
    std::vector<uint8_t> data(64 * mebi, me.rank == 0 ? 1 : 0);
    if (me.rank == 0) {
      const tutti_status status =
          tutti_send(me.comm, data.data(), data.size(), TUTTI_UINT8, 1, 0, nullptr, nullptr);
      RANK_CHECK(status == TUTTI_OK || status == TUTTI_ABORTED, "{}", tutti_last_error());
      me.await("aborted");
      tutti_comm_abort(me.comm, "likewise");
      return me.signal("ended");
    }
    tutti_work* work = nullptr;
    RANK_OK(tutti_recv(me.comm, data.data(), data.size(), TUTTI_UINT8, 0, 0, nullptr, &work));
    const volatile uint8_t& early = data[mebi / 2];
    while (early == 0) sleep_for(100us);
    RANK_OK(tutti_comm_abort(me.comm, "enough"));
    finish(work);
    const std::span<uint8_t> rest = std::span(data).subspan(mebi / 2);
    const std::span frontier = rest.subspan(std::ranges::find(rest, 0) - rest.begin());
    const std::vector seen(frontier.begin(), frontier.begin() + std::min(frontier.size(), mebi));
    me.signal("aborted");
    me.await("ended");
    sleep_for(100ms);
    RANK_CHECK(std::equal(seen.begin(), seen.end(), frontier.begin()));
  });
}

TEST_CASE("a buffer that was registered, and is mapped again at its address, holds the new data",
          "[.job]") {
  run(on_both_devices(transport()), [](Rank& me) {
    constexpr size_t size = 300'000;
    void* address = nullptr;
    for (int round = 0; round < 4; ++round) {
      address = mmap(address, size, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | (round > 0 ? MAP_FIXED : 0), -1, 0);
      const std::span bytes(static_cast<std::byte*>(address), size);
      if (round != 2) RANK_OK(tutti_mem_register(address, size, TUTTI_MEMORY_HOST));
      if (me.rank == 0) fill(bytes, random_bytes(round));
      RANK_OK(tutti_broadcast(me.comm, address, address, size, TUTTI_UINT8, 0, nullptr, nullptr));
      RANK_CHECK(holds(bytes, random_bytes(round)), "in round {}", round);
      if (round != 2) RANK_OK(tutti_mem_deregister(address));
    }
  });
}

TEST_CASE("a waiter sleeps, and a process may exit without destroying its communicator", "[.job]") {
  run(on_both_devices(transport()), [](Rank& me) {
    RANK_OK(barrier(me));
    if (me.rank == 0) sleep_for(1500ms);
    const std::clock_t start = std::clock();
    RANK_OK(barrier(me));
    RANK_CHECK(std::clock() - start < CLOCKS_PER_SEC / 2, "it spun");
    me.meet("done");
    me.comm = nullptr;
  });
}

}  // namespace
}  // namespace tutti::testing
