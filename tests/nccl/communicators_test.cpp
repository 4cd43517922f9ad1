// Making and ending communicators: ids, calls that do not block, split, shrink, revoke and exit.
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <thread>

#include "tests/nccl/ranks.hpp"

namespace tutti::testing {
namespace {

ncclComm_t shrink(ncclComm_t comm, std::vector<int> excluded, int flags) {
  ncclComm_t part = nullptr;
  RANK_NCCL(ncclCommShrink(comm, excluded.data(), excluded.size(), &part, nullptr, flags));
  return part;
}

TEST_CASE("an init, a split and a finalize that do not block return before their peers call") {
  ON_EACH_PLACE;
  run(nccl_job(2), [&](Rank& me) {
    Buffers buffers(place, me.rank);
    const ncclUniqueId id = shared_id(me);
    ncclConfig_t config = non_blocking();
    ncclComm_t comm = nullptr, part = nullptr;
    if (me.rank == 1) me.await("init returned");
    RANK_NCCL_GIVES(ncclCommInitRankConfig(&comm, 2, id, me.rank, &config), ncclInProgress);
    config = {};  // The library must have copied it.
    if (me.rank == 0) RANK_NCCL_GIVES(state_of(comm), ncclInProgress);
    me.signal("init returned");
    RANK_NCCL(final_state(comm));
    check_members(me, buffers, comm, {0, 1});

    if (me.rank == 1) me.await("split returned");
    const ncclResult_t split = ncclCommSplit(comm, 0, -me.rank, &part, nullptr);
    RANK_CHECK(split == ncclInProgress || split == ncclSuccess);
    if (me.rank == 0) RANK_NCCL_GIVES(state_of(comm), ncclInProgress);
    me.signal("split returned");
    RANK_NCCL(final_state(comm));
    RANK_NCCL(final_state(part));
    check_members(me, buffers, part, {1, 0});

    if (me.rank == 1) me.await("finalize returned");
    for (ncclComm_t each : {part, comm}) RANK_NCCL_GIVES(ncclCommFinalize(each), ncclInProgress);
    me.signal("finalize returned");
    for (ncclComm_t each : {part, comm}) {
      RANK_NCCL(final_state(each));
      RANK_NCCL(ncclCommDestroy(each));
    }
  });
}

TEST_CASE("an abort ends an init whose peer never comes, and the rank can start anew") {
  const int alone = GENERATE(0, 1);
  CAPTURE(alone);
  run(nccl_job(2), [&](Rank& me) {
    const ncclUniqueId id = shared_id(me, "stuck");
    if (me.rank == alone) {
      ncclConfig_t config = non_blocking();
      ncclComm_t stuck = nullptr;
      RANK_NCCL_GIVES(ncclCommInitRankConfig(&stuck, 2, id, me.rank, &config), ncclInProgress);
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      RANK_CHECK(state_of(stuck) == ncclInProgress);
      RANK_NCCL(ncclCommAbort(stuck));
    }
    Buffers buffers(Place::host, 0);
    ncclComm_t comm = init_rank(me);
    check_members(me, buffers, comm, {0, 1});
    RANK_NCCL(ncclCommDestroy(comm));
  });
}

TEST_CASE("an abort ends a split or a shrink whose peer never comes") {
  const bool splits = GENERATE(true, false);
  const int alone = GENERATE(0, 1);
  CAPTURE(splits, alone);
  run(nccl_job(3), [&](Rank& me) {
    ncclConfig_t config = non_blocking();
    ncclComm_t comm = nullptr, part = nullptr;
    ncclCommInitRankConfig(&comm, 3, shared_id(me), me.rank, &config);
    RANK_NCCL(final_state(comm));
    me.meet("ready");
    if (me.rank == alone) {
      int excluded = 2;
      splits ? ncclCommSplit(comm, 0, 0, &part, nullptr)
             : ncclCommShrink(comm, &excluded, 1, &part, nullptr, NCCL_SHRINK_DEFAULT);
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      RANK_NCCL_GIVES(state_of(comm), ncclInProgress);
    } else {
      me.await("aborted");
    }
    RANK_NCCL(ncclCommAbort(comm));
    RANK_NCCL(ncclCommAbort(part));
    me.signal("aborted");
  });
}

TEST_CASE("ranks that disagree about their number are told so, with or without blocking") {
  run(nccl_job(2), [](Rank& me) {
    ncclConfig_t config = non_blocking();
    ncclComm_t comm = nullptr;
    const ncclUniqueId id = shared_id(me);
    if (me.rank == 0) {
      RANK_NCCL_GIVES(ncclCommInitRankConfig(&comm, 2, id, 0, &config), ncclInProgress);
      RANK_NCCL_GIVES(final_state(comm), ncclInvalidUsage, "size");
    } else {
      RANK_NCCL_GIVES(ncclCommInitRank(&comm, 3, id, 1), ncclInvalidUsage, "size");
    }
    RANK_NCCL(ncclCommAbort(comm));
    me.meet("told");
  });
}

TEST_CASE("an id that is garbage, or has served an init, is refused at once") {
  run(nccl_job(2), [](Rank& me) {
    ncclComm_t comm = nullptr;
    ncclUniqueId id;
    for (const int byte : {0, int{'x'}, 0xff}) {
      std::memset(&id, byte, sizeof id);
      RANK_NCCL_GIVES(ncclCommInitRank(&comm, 2, id, me.rank), ncclInvalidArgument, "id");
    }
    id = shared_id(me);
    RANK_NCCL(ncclCommInitRank(&comm, 2, id, me.rank));
    me.meet("first init");
    ncclComm_t again = nullptr;
    RANK_CHECK(ncclCommInitRank(&again, 2, id, me.rank) != ncclSuccess);
    RANK_CHECK(contains(ncclGetLastError(nullptr), "id"), "{}", ncclGetLastError(nullptr));
    Buffers buffers(Place::host, 0);
    check_members(me, buffers, comm, {0, 1});
    RANK_NCCL(ncclCommDestroy(comm));
  });
}

TEST_CASE("ids serve in any order, and outlive a maker that is no rank once init has ended") {
  Job job(nccl_job(3), [](Rank& me) {
    const std::array ids{shared_id(me, "first", 2), shared_id(me, "second", 2)};
    if (me.rank == 2) return void(me.await("made", 2));
    std::array<ncclComm_t, 2> comms{};
    RANK_NCCL(ncclCommInitRank(&comms[1], 2, ids[1], 1 - me.rank));
    RANK_NCCL(ncclCommInitRank(&comms[0], 2, ids[0], me.rank));
    me.signal("made");
    me.await("maker ended");
    Buffers buffers(Place::host, 0);
    check_members(me, buffers, comms[0], {0, 1});
    check_members(me, buffers, comms[1], {1, 0});
    for (ncclComm_t comm : comms) RANK_NCCL(ncclCommDestroy(comm));
  });
  CHECK(job.wait(2) == 0);
  job.signal("maker ended");
  job.finish();
}

TEST_CASE("ncclCommInitRankScalable takes ids from several ranks") {
  run(nccl_job(3), [](Rank& me) {
    std::array ids{shared_id(me, "first", 0), shared_id(me, "second", 2)};
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comm = nullptr;
    RANK_NCCL_GIVES(ncclCommInitRankScalable(&comm, 3, me.rank, 0, ids.data(), &config),
                    ncclInvalidArgument);
    RANK_NCCL(ncclCommInitRankScalable(&comm, 3, me.rank, 2, ids.data(), &config));
    Buffers buffers(Place::host, 0);
    check_members(me, buffers, comm, {0, 1, 2});
    RANK_NCCL(ncclCommDestroy(comm));
  });
}

TEST_CASE("a split orders by key and then by rank, and its parts outlive their parent") {
  ON_EACH_PLACE;
  run(nccl_job(4), with_comm(place, [](Rank& me, Buffers& buffers, ncclComm_t comm) {
        ncclComm_t three = comm, pair = nullptr, alone = nullptr;
        const int key = std::array{7, 0, 7, -3}[me.rank];
        RANK_NCCL(
            ncclCommSplit(comm, me.rank == 1 ? NCCL_SPLIT_NOCOLOR : INT_MAX, key, &three, nullptr));
        RANK_CHECK((three == nullptr) == (me.rank == 1));
        RANK_NCCL(ncclCommSplit(comm, me.rank % 2, 0, &pair, nullptr));
        RANK_NCCL(ncclCommDestroy(comm));
        RANK_NCCL(ncclCommSplit(pair, me.rank, 0, &alone, nullptr));
        if (three != nullptr) check_members(me, buffers, three, {3, 0, 2});
        check_members(me, buffers, pair, {me.rank % 2, me.rank % 2 + 2});
        check_members(me, buffers, alone, {me.rank});
        int device = -1;
        RANK_NCCL(ncclCommCuDevice(alone, &device));
        if (buffers.place == Place::cuda && has_stand_in()) RANK_CHECK(device == me.rank);
        for (ncclComm_t each : {three, pair, alone}) RANK_NCCL(ncclCommDestroy(each));
      }));
}

TEST_CASE("a shrink leaves its parent usable, and both can shrink again") {
  ON_EACH_PLACE;
  run(nccl_job(4), with_comm(place, [](Rank& me, Buffers& buffers, ncclComm_t comm) {
        for (int round = 0; round < 2 && me.rank != 0; ++round) {
          ncclComm_t three = shrink(comm, {0}, NCCL_SHRINK_DEFAULT);
          check_members(me, buffers, three, {1, 2, 3});
          if (me.rank != 2) {
            ncclComm_t two = shrink(three, {1}, NCCL_SHRINK_DEFAULT);
            check_members(me, buffers, two, {1, 3});
            RANK_NCCL(ncclCommDestroy(two));
          }
          RANK_NCCL(ncclCommDestroy(three));
        }
        check_members(me, buffers, comm, {0, 1, 2, 3});
        if (me.rank % 2 == 0) {  // Rank 0 has made fewer shrinks than rank 2.
          ncclComm_t even = shrink(comm, {3, 1}, NCCL_SHRINK_DEFAULT);
          check_members(me, buffers, even, {0, 2});
          RANK_NCCL(ncclCommDestroy(even));
        }
        check_members(me, buffers, comm, {0, 1, 2, 3});
        RANK_NCCL(ncclCommDestroy(comm));
      }));
}

TEST_CASE("a shrink does not wait for an excluded rank that is hung or dead") {
  ON_EACH_PLACE;
  const auto [victim, signal] =
      GENERATE(table<int, int>({{0, SIGSTOP}, {0, SIGKILL}, {2, SIGKILL}}));
  CAPTURE(victim, signal);
  Job job(nccl_job(3, {{"TUTTI_SILENCE", "inf"}}),
          with_comm(place, [&](Rank& me, Buffers& buffers, ncclComm_t comm) {
            check_members(me, buffers, comm, {0, 1, 2});
            me.signal("ready");
            me.await("fault");
            // On a GPU, the shrink must end a call that waits for the victim.
            if (place == Place::cuda || signal == SIGKILL)
              buffers.sum(buffers.make(few, 1), few, comm);
            ncclComm_t part = shrink(comm, {victim}, NCCL_SHRINK_ABORT);
            RANK_NCCL(ncclCommAbort(comm));
            check_members(me, buffers, part, victim == 0 ? std::vector{1, 2} : std::vector{0, 1});
            RANK_NCCL(ncclCommDestroy(part));
            me.signal("done");
          }));
  job.await("ready", 3);
  signal == SIGSTOP ? job.stop(victim) : (job.kill(victim), void(job.wait(victim)));
  job.signal("fault");
  job.await("done", 2);
  job.kill(victim);
  job.finish();
}

TEST_CASE("one survivor of three can shrink, and so can ranks that have had a mismatch") {
  const bool mismatch = GENERATE(true, false);
  CAPTURE(mismatch);
  Job job(nccl_job(3), with_comm(Place::host, [&](Rank& me, Buffers& buffers, ncclComm_t comm) {
            me.meet("ready");
            if (!mismatch && me.rank != 1) raise(SIGKILL);
            RANK_NCCL_GIVES(buffers.sum(buffers.make(few, 1), few - me.rank / 2, comm),
                            mismatch ? ncclInvalidUsage : ncclRemoteError);
            if (me.rank != 2) {
              ncclComm_t part =
                  shrink(comm, mismatch ? std::vector{2} : std::vector{0, 2}, NCCL_SHRINK_ABORT);
              check_members(me, buffers, part, mismatch ? std::vector{0, 1} : std::vector{1});
              RANK_NCCL(ncclCommDestroy(part));
            }
            RANK_NCCL(ncclCommAbort(comm));
          }));
  if (!mismatch) CHECK((job.wait(0) == -SIGKILL && job.wait(2) == -SIGKILL));
  job.finish();
}

TEST_CASE("a revoke ends a call that waits and refuses new ones, and split and shrink still work") {
  ON_EACH_PLACE;
  run(nccl_job(3), with_comm(place, [](Rank& me, Buffers& buffers, ncclComm_t comm) {
        check_members(me, buffers, comm, {0, 1, 2});
        me.meet("ready");
        int32_t* buffer = buffers.make(few, 1);
        std::jthread caller([&] {
          buffers.select();
          if (me.rank != 2) buffers.sum(buffer, few, comm);
          buffers.synchronize();
        });
        std::this_thread::sleep_for(std::chrono::milliseconds(50));
        RANK_NCCL_GIVES(ncclCommRevoke(comm, 1), ncclInvalidArgument);
        RANK_NCCL(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
        caller.join();
        RANK_NCCL(final_state(comm));
        RANK_NCCL_GIVES(buffers.sum(buffer, few, comm), ncclInvalidUsage, "revoked");
        RANK_NCCL_GIVES(ncclCommFinalize(comm), ncclInvalidUsage, "revoked");

        ncclComm_t part = nullptr;
        RANK_NCCL(ncclCommSplit(comm, 0, -me.rank, &part, nullptr));
        check_members(me, buffers, part, {2, 1, 0});
        RANK_NCCL(ncclCommDestroy(part));
        if (me.rank != 1) {
          part = shrink(comm, {1}, NCCL_SHRINK_DEFAULT);
          check_members(me, buffers, part, {0, 2});
          RANK_NCCL(ncclCommDestroy(part));
        }
        RANK_NCCL(ncclCommDestroy(comm));
      }));
}

TEST_CASE("a rank that is done may destroy, abort or just exit before its peer has begun") {
  ON_EACH_PLACE;
  const std::string ending = GENERATE("destroy", "abort", "exit");
  const std::string shm_disabled = GENERATE("0", "1");
  CAPTURE(ending, shm_disabled);
  run(nccl_job(2, {{"NCCL_SHM_DISABLE", shm_disabled}, {"NCCL_P2P_DISABLE", shm_disabled}}),
      with_comm(place, [&](Rank& me, Buffers& buffers, ncclComm_t comm) {
        check_members(me, buffers, comm, {0, 1});
        int32_t *shared = buffers.make(few, me.rank + 1), *message = buffers.make(few, me.rank + 3);
        if (me.rank == 1) std::this_thread::sleep_for(std::chrono::milliseconds(100));
        RANK_NCCL(ncclBcast(shared, few, ncclInt32, 0, comm, buffers.stream));
        RANK_NCCL(me.rank == 0 ? buffers.send(message, few, 1, comm)
                               : buffers.receive(message, few, 0, comm));
        RANK_CHECK(buffers.holds(shared, few, 1) && buffers.holds(message, few, 3), "{}",
                   ncclGetErrorString(state_of(comm)));
        if (ending == "destroy") RANK_NCCL(ncclCommDestroy(comm));
        if (ending == "abort") RANK_NCCL(ncclCommAbort(comm));
      }));
}

TEST_CASE("a send that its stream has passed needs its sender no more") {
  const size_t count = GENERATE(few, many);
  const std::string way = GENERATE("alone", "in a graph", "before a collective");
  CAPTURE(count, way);
  run(nccl_job(2), with_comm(Place::cuda, [&](Rank& me, Buffers& buffers, ncclComm_t comm) {
        check_members(me, buffers, comm, {0, 1});
        int32_t *message = buffers.make(count, me.rank + 3), *sum = buffers.make(few, 1);
        const bool sums = way == "before a collective";
        if (me.rank == 1) {
          for (int run = 0; run < 2; ++run) {
            if (sums) RANK_NCCL(buffers.sum(sum, few, comm));
            std::this_thread::sleep_for(std::chrono::milliseconds(30));
            RANK_NCCL(buffers.receive(message, count, 0, comm));
            RANK_CHECK(buffers.holds(message, count, 3));
            buffers.set(message, count, 0);
          }
          return RANK_NCCL(ncclCommAbort(comm));
        }
        const auto post = [&] {
          RANK_NCCL(ncclGroupStart());
          RANK_NCCL(buffers.send(message, count, 1, comm));
          if (sums) RANK_NCCL(buffers.sum(sum, few, comm));
          RANK_NCCL(ncclGroupEnd());
        };
        std::optional<Graph> graph;
        if (way == "in a graph") graph.emplace(buffers.stream, post);
        for (int run = 0; run < 2; ++run) graph ? graph->launch(buffers.stream) : post();
        buffers.synchronize();
        _exit(0);
      }));
}

TEST_CASE("ranks may both send before they receive, with no group") {
  run(nccl_job(2), with_comm(Place::cuda, [](Rank& me, Buffers& buffers, ncclComm_t comm) {
        int32_t *sent = buffers.make(many, me.rank + 1), *received = buffers.make(many, 0);
        RANK_NCCL(buffers.send(sent, many, 1 - me.rank, comm));
        RANK_NCCL(buffers.receive(received, many, 1 - me.rank, comm));
        RANK_CHECK(buffers.holds(received, many, 2 - me.rank));
        RANK_NCCL(ncclCommDestroy(comm));
      }));
}

TEST_CASE("a communicator that blocks is never in progress") {
  run(nccl_job(2), with_comm(Place::host, [](Rank& me, Buffers&, ncclComm_t comm) {
        if (me.rank == 1) me.await("polled");
        std::jthread watchdog([&] {
          for (int poll = 0; poll < 30; ++poll) {
            RANK_NCCL(state_of(comm));
            std::this_thread::sleep_for(std::chrono::milliseconds(1));
          }
          me.signal("polled");
        });
        ncclComm_t part = nullptr;
        RANK_NCCL(ncclCommSplit(comm, 0, 0, &part, nullptr));
        watchdog.join();
        for (ncclComm_t each : {part, comm}) RANK_NCCL(ncclCommDestroy(each));
      }));
}

TEST_CASE("a finalize waits for the calls on the stream, and refuses later ones") {
  ON_EACH_PLACE;
  run(nccl_job(2), with_comm(place, [](Rank& me, Buffers& buffers, ncclComm_t comm) {
        check_members(me, buffers, comm, {0, 1});
        int32_t* buffer = buffers.make(many, 1);
        if (me.rank == 1) std::this_thread::sleep_for(std::chrono::milliseconds(50));
        RANK_NCCL(buffers.sum(buffer, many, comm));
        RANK_NCCL(ncclCommFinalize(comm));
        RANK_CHECK(buffers.holds_now(buffer, many, 2));
        RANK_NCCL(state_of(comm));
        RANK_CHECK(buffers.sum(buffer, many, comm) != ncclSuccess);
        RANK_NCCL(ncclCommDestroy(comm));
      }));
}

TEST_CASE("the exit of a forked child leaves its parent's communicator alone", "[forks]") {
  run(nccl_job(2), with_comm(Place::host, [](Rank& me, Buffers& buffers, ncclComm_t comm) {
        const pid_t child = fork();
        if (child == 0) std::exit(EXIT_SUCCESS);
        int status = -1;
        RANK_CHECK(waitpid(child, &status, 0) == child && status == 0);
        check_members(me, buffers, comm, {0, 1});
        RANK_NCCL(ncclCommDestroy(comm));
      }));
}

}  // namespace
}  // namespace tutti::testing
