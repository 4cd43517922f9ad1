// The C++ wrapper: each function reaches the right C function with the right sizes.
#include <atomic>
#include <catch2/catch.hpp>
#include <tutti/tutti.hpp>

#include "tests/support/job.hpp"

namespace tutti::testing {
namespace {

using namespace std::chrono_literals;
using Ints = std::vector<int>;
using Lists = std::vector<Ints>;

static_assert(dtype_of<int8_t> == TUTTI_INT8 && dtype_of<long long> == TUTTI_INT64);
static_assert(dtype_of<uint16_t> == TUTTI_UINT16 && dtype_of<uint32_t> == TUTTI_UINT32);
static_assert(std::is_convertible_v<std::span<int>, Out> && !std::is_convertible_v<Ints, In>);

void run_pair(const std::function<void(Rank&, Comm&)>& body) {
  run({}, [&](Rank& me) {
    Comm comm(std::exchange(me.comm, nullptr));
    body(me, comm);
  });
}

void check_throws(tutti_status status, std::string_view phrase,
                  const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    RANK_CHECK(error.status() == status && contains(error.what(), phrase), "{}", error.what());
    return;
  }
  RANK_CHECK(false, "nothing was thrown about \"{}\"", phrase);
}

TEST_CASE("the wrapper makes each collective with equal counts") {
  run_pair([](Rank&, Comm& comm) {
    const bool first = comm.rank() == 0;
    const Ints in = first ? Ints{1, 2} : Ints{10, 20};
    Ints one(1);
    Ints two(2);
    Ints four(4);
    comm.allreduce(in, two);
    RANK_CHECK((two == Ints{11, 22}));
    comm.reduce(in, first ? Out() : two, TUTTI_PROD, 1);
    RANK_CHECK((first || two == Ints{10, 40}));
    comm.broadcast(first ? in : In(), two, 0);
    RANK_CHECK((two == Ints{1, 2}));
    comm.barrier();
    comm.reduce_scatter(in, one, TUTTI_MAX);
    RANK_CHECK(one[0] == (first ? 10 : 20));
    comm.gather(in, first ? four : Out(), 0);
    RANK_CHECK((four == (first ? Ints{1, 2, 10, 20} : Ints(4))));
    comm.allgather(one, two);
    RANK_CHECK((two == Ints{10, 20}));
    comm.alltoall(in, two);
    RANK_CHECK((two == (first ? Ints{1, 10} : Ints{2, 20})));
    comm.scatter(first ? in : In(), one, 0);
    RANK_CHECK(one[0] == comm.rank() + 1);
    comm.destroy();
  });
}

TEST_CASE("the wrapper makes each v collective") {
  run_pair([](Rank& me, Comm& comm) {
    const Lists blocks{{1}, {2, 3}};
    const Ints& mine = blocks[me.rank];
    Lists lists{Ints(1), Ints(2)};
    Ints out(mine.size());
    comm.gatherv(mine, me.rank == 0 ? lists : Outs(), 0);
    RANK_CHECK((lists == blocks) == (me.rank == 0));
    comm.allgatherv(mine, lists);
    RANK_CHECK(lists == blocks);
    comm.scatterv(me.rank == 1 ? blocks : Ins(), out, 1);
    RANK_CHECK(out == mine);
    comm.reduce_scatterv(blocks, out);
    RANK_CHECK(out.back() == 2 * mine.back());
    lists.assign(2, Ints(mine.size()));
    comm.alltoallv(blocks, lists);
    RANK_CHECK(lists == Lists(2, mine));
  });
}

TEST_CASE("the wrapper's handles, batches and messages") {
  run_pair([](Rank& me, Comm& comm) {
    const int peer = 1 - me.rank;
    MappedVector<float> data(1000, 3);
    {
      const Work waited_for_by_its_destructor =
          comm.async().allreduce(data, data, TUTTI_SUM, {.factor = 0.5});
    }
    RANK_CHECK(data == MappedVector<float>(1000, 3));

    Envelope found;
    const Work probe = comm.async().probe(found, peer, 7);
    RANK_CHECK(!probe.test() && !probe.wait_for(1ms));
    probe.on_done([&me](tutti_status status, const char*) {
      if (status == TUTTI_OK) me.signal("found");
    });
    me.meet("probing");
    const Ints in(3, me.rank);
    comm.async().send(in, peer, 7).detach();
    me.await("found", 2);
    RANK_CHECK(probe.test() && found.count == 3 && found.dtype == TUTTI_INT32);

    Ints out(found.count, -1);
    const Registration registration(std::as_writable_bytes(std::span(out)));
    const Batch batch = comm.batch();
    batch.recv(out, peer, 7);
    batch.allreduce(data, data);
    batch.post().wait();
    batch.allreduce(data, data);
    batch.run();
    RANK_CHECK(out == Ints(3, peer) && data.back() == 12);
    comm.destroy();
  });
}

TEST_CASE("the wrapper checks sizes and types, and throws the library's failures") {
  run_pair([](Rank& me, Comm& comm) {
    Ints three(3);
    std::vector<float> floats(3);
    Lists too_few(1);
    check_throws(TUTTI_INVALID_ARGUMENT, "sizes", [&] { comm.allgather(three, three); });
    check_throws(TUTTI_INVALID_ARGUMENT, "sizes", [&] { comm.alltoall(three, three); });
    check_throws(TUTTI_INVALID_ARGUMENT, "sizes", [&] { comm.allgatherv(three, too_few); });
    check_throws(TUTTI_INVALID_ARGUMENT, "type", [&] { comm.allreduce(three, floats); });
    check_throws(TUTTI_INVALID_ARGUMENT, "spiral", [] { Config{{"algorithm", "spiral"}}; });
    Ints mask(2);
    check_throws(TUTTI_INVALID_ARGUMENT, "each rank", [&] { comm.barrier({.active = three}); });
    check_throws(TUTTI_UNSUPPORTED, "CUDA memory", [&] { comm.barrier({.active = mask}); });
    check_throws(TUTTI_TIMEOUT, "late",
                 [&] { comm.recv(three, 1 - me.rank, 0, {.timeout = 10ms, .label = "late"}); });
    comm.barrier();
    RANK_CHECK((comm.active() == Ints{1, 1}));
    const Work barrier = comm.async().barrier();
    barrier.wait();
    RANK_CHECK((comm.active(barrier) == Ints{1, 1}));
    RANK_CHECK((comm.admit() == Ints{0, 0}));
    RANK_CHECK(comm.shrink().size() == 2);

    auto aborted = [&me](tutti_status, const char* text) { me.signal("aborted", text); };
    comm.on_abort(aborted);
    me.meet("watching");
    if (me.rank == 0) comm.abort("enough");
    RANK_CHECK(contains(me.await("aborted", 2), "enough"));
    check_throws(TUTTI_ABORTED, "enough", [&] { comm.check(); });
    comm.destroy();
  });
}

TEST_CASE(
    "the wrapper makes communicators from a ticket or a unique id, by a split and for threads") {
  run({.init = false}, [](Rank& me) {
    std::atomic<int> messages = 0;
    auto count = [&](tutti_log_level, const char*) { ++messages; };
    auto interrupt = [] { return true; };
    set_log_callback(count);
    {
      Config config{
          {"rank", std::to_string(me.rank)}, {"size", "2"}, {"interface", "lo"}, {"log", "debug"}};
      if (me.rank == 0) me.signal("ticket", config.create_ticket());
      config.set("ticket", me.await("ticket"));
      const std::optional<Comm> part = Comm(config).split(me.rank - 1);
      RANK_CHECK(me.rank == 0 ? !part : part->size() == 1);
      if (me.rank == 1) me.signal("id", config.create_unique_id());
      config.set("ticket", me.await("id"));
      RANK_CHECK(Comm(config).shrink_to(Ints{1, 0}).rank() == 1 - me.rank);
    }
    reset_log_callback();
    RANK_CHECK(messages > 0);

    Config config;
    config.set_interrupt(interrupt);
    const std::vector<Comm> comms = Comm::init_all(3, config);
    RANK_CHECK(comms[2].rank() == 2 && comms[2].size() == 3);
    check_throws(TUTTI_ABORTED, "interrupt", [&] { comms[0].barrier(); });
    check_throws(TUTTI_INVALID_ARGUMENT, "store", [&] { config.set_store({}); });
    RANK_CHECK((partition(7, 3, 1) == std::pair<size_t, size_t>(3, 5)) &&
               version() == PROJECT_VERSION);
  });
}

}  // namespace
}  // namespace tutti::testing
