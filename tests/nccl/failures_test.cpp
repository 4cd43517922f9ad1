// How a mismatch, a lost rank, a timeout and an abort reach a program.
#include <thread>

#include "tests/nccl/ranks.hpp"

namespace tutti::testing {
namespace {

TEST_CASE("a mismatch is named on every rank, in a group too, and to another thread") {
  ON_EACH_PLACE;
  const bool grouped = GENERATE(false, true);
  CAPTURE(grouped);
  run(nccl_job(3), with_comm(place, [&](Rank& me, Buffers& buffers, ncclComm_t comm) {
        ncclComm_t other = init_rank(me, "other");
        int32_t *buffer = buffers.make(9, 1), *unharmed = buffers.make(few, 1);
        if (grouped) RANK_NCCL(ncclGroupStart());
        RANK_NCCL(buffers.sum(unharmed, few, other));
        ncclResult_t result = buffers.sum(buffer, me.rank == 2 ? 9 : 8, comm);
        if (grouped) result = ncclGroupEnd();
        RANK_NCCL_GIVES(buffers.outcome(result, comm), ncclInvalidUsage, "rank 2 ", "8 x int32",
                        "9 x int32");
        std::thread([&] {  // as PyTorch's watchdog
          RANK_CHECK(contains(ncclGetLastError(comm), "9 x int32"));
          RANK_NCCL_GIVES(state_of(comm), ncclInvalidUsage, "9 x int32");
        })
            .join();
        RANK_NCCL_GIVES(buffers.sum(buffer, 8, comm), ncclInvalidUsage, "9 x int32");
        RANK_CHECK(buffers.holds(unharmed, few, 3));
        check_members(me, buffers, other, {0, 1, 2});
        RANK_NCCL(ncclCommAbort(comm));
        RANK_NCCL(ncclCommDestroy(other));
      }));
}

TEST_CASE("a message must agree in bytes, and fails its communicator otherwise") {
  ON_EACH_PLACE;
  const size_t expected = GENERATE(few - 1, few + 1);
  CAPTURE(expected);
  run(nccl_job(2), with_comm(place, [&](Rank& me, Buffers& buffers, ncclComm_t comm) {
        int32_t* buffer = buffers.make(few + 1, me.rank + 1);
        if (me.rank == 0) {
          RANK_NCCL(buffers.send(buffer, few, 1, comm));
          me.await("received");
          buffers.send(buffer, few, 1, comm);
          RANK_CHECK(first_error(comm) != ncclSuccess);
          RANK_CHECK(contains(ncclGetLastError(comm), "rank 1"), "{}", ncclGetLastError(comm));
        } else {
          RANK_NCCL(ncclRecv(buffer, few * sizeof *buffer, ncclUint8, 0, comm, buffers.stream));
          RANK_CHECK(buffers.holds(buffer, few, 1));
          me.signal("received");
          RANK_NCCL_GIVES(buffers.outcome(buffers.receive(buffer, expected, 0, comm), comm),
                          ncclInvalidUsage, "rank 0");
          RANK_NCCL_GIVES(state_of(comm), ncclInvalidUsage);
        }
        me.meet("told");
        RANK_NCCL(ncclCommAbort(comm));
      }));
}

TEST_CASE("a killed rank is named to ranks in a collective, a receive, a replay or no call") {
  ON_EACH_PLACE;
  const bool in_collective = GENERATE(true, false);
  CAPTURE(in_collective);
  Job job(nccl_job(3), with_comm(place, [&](Rank& me, Buffers& buffers, ncclComm_t comm) {
            check_members(me, buffers, comm, {0, 1, 2});
            int32_t* buffer = buffers.make(few, 1);
            const auto call = [&] {
              return in_collective ? buffers.sum(buffer, few, comm)
                                   : buffers.receive(buffer, few, 1, comm);
            };
            std::optional<Graph> graph;
            if (place == Place::cuda && me.rank == 2)
              graph.emplace(buffers.stream, [&] { RANK_NCCL(call()); });
            me.signal("ready");
            if (me.rank == 1) me.await("never");
            if (graph) graph->launch(buffers.stream);
            const ncclResult_t result = me.rank == 0 ? buffers.outcome(call(), comm)
                                        : graph      ? buffers.outcome(ncclSuccess, comm)
                                                     : first_error(comm);
            RANK_NCCL_GIVES(result, ncclRemoteError, "rank 1 ");
            RANK_NCCL_GIVES(state_of(comm), ncclRemoteError, "rank 1 ");
            graph.reset();
            RANK_NCCL(ncclCommAbort(comm));
          }));
  job.await("ready", 3);
  job.kill(1);
  job.finish();
}

TEST_CASE("a rank that exits without its call is named, whatever its status") {
  const int status = GENERATE(0, 3);
  CAPTURE(status);
  Job job(nccl_job(2), with_comm(Place::host, [&](Rank& me, Buffers& buffers, ncclComm_t comm) {
            me.meet("ready");
            if (me.rank == 1) std::exit(status);
            RANK_NCCL_GIVES(buffers.sum(buffers.make(few, 1), few, comm), ncclRemoteError,
                            "rank 1 ");
            RANK_NCCL(ncclCommAbort(comm));
          }));
  CHECK(job.wait(1) == status);
  job.finish();
}

TEST_CASE("a rank that is late beyond the timeout is named") {
  run(nccl_job(2, {{"TUTTI_TIMEOUT", "2"}}),
      with_comm(Place::host, [](Rank& me, Buffers& buffers, ncclComm_t comm) {
        if (me.rank == 0) {
          RANK_NCCL_GIVES(buffers.sum(buffers.make(few, 1), few, comm), ncclRemoteError, "rank 1 ");
        }
        me.meet("told");
        RANK_NCCL(ncclCommAbort(comm));
      }));
}

TEST_CASE("an abort from another thread ends a call that waits, and the peers are told") {
  ON_EACH_PLACE;
  const std::string call = GENERATE("collective", "first collective", "receive", "send", "group");
  CAPTURE(call);
  run(nccl_job(2), with_comm(place, [&](Rank& me, Buffers& buffers, ncclComm_t comm) {
        if (call != "first collective") check_members(me, buffers, comm, {0, 1});
        int32_t *buffer = buffers.make(many, 1), *second = buffers.make(few, 1);
        me.meet("ready");
        if (me.rank == 1) {
          me.await("aborted");
          RANK_NCCL_GIVES(buffers.outcome(buffers.sum(buffer, few, comm), comm), ncclRemoteError,
                          "rank 0 ", "ncclCommAbort");
          return RANK_NCCL(ncclCommAbort(comm));
        }
        std::jthread watchdog([&] {
          std::this_thread::sleep_for(std::chrono::milliseconds(100));
          RANK_NCCL(ncclCommAbort(comm));
        });
        if (call == "group") ncclGroupStart();
        ncclResult_t result = call == "receive" ? buffers.receive(buffer, many, 1, comm)
                              : call == "send"  ? buffers.send(buffer, many, 1, comm)
                                                : buffers.sum(buffer, many, comm);
        if (call == "group") {
          buffers.receive(second, few, 1, comm);
          result = ncclGroupEnd();
        }
        RANK_CHECK(place == Place::cuda || result != ncclSuccess);
        buffers.synchronize();
        watchdog.join();
        me.signal("aborted");
      }));
}

TEST_CASE("a group whose communicator has been aborted meanwhile fails at its end") {
  ON_EACH_PLACE;
  run(nccl_job(2), with_comm(place, [](Rank&, Buffers& buffers, ncclComm_t comm) {
        RANK_NCCL(ncclGroupStart());
        RANK_NCCL(buffers.sum(buffers.make(few, 1), few, comm));
        std::thread([&] { RANK_NCCL(ncclCommAbort(comm)); }).join();
        RANK_CHECK(ncclGroupEnd() != ncclSuccess);
      }));
}

TEST_CASE("one thread aborts, one by one, ranks whose streams wait for each other") {
  run(nccl_job(1), [](Rank&) {
    std::deque<Buffers> buffers;
    std::array<ncclComm_t, 2> comms{};
    std::array<int32_t*, 2> data{};
    std::array<int, 2> devices{};
    for (const int rank : {0, 1}) {
      data[rank] = buffers.emplace_back(Place::cuda, rank).make(few, 1);
      devices[rank] = buffers.back().ordinal;
    }
    RANK_NCCL(ncclCommInitAll(comms.data(), 2, devices.data()));
    RANK_NCCL(ncclGroupStart());
    RANK_NCCL(buffers[0].sum(data[0], few, comms[0]));
    RANK_NCCL(buffers[1].receive(data[1], few, 0, comms[1]));
    RANK_NCCL(ncclGroupEnd());
    for (const int rank : {1, 0}) {
      RANK_NCCL(ncclCommAbort(comms[rank]));
      buffers[rank].synchronize();
    }
  });
}

}  // namespace
}  // namespace tutti::testing
