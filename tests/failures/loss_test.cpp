// Ranks that exit, are killed, or destroy the communicator while others need them.
#include <catch2/catch.hpp>

#include "tests/failures/faults.hpp"
#include "tests/support/messages.hpp"

namespace tutti::testing {
namespace {

TEST_CASE("a rank that exits straight after init is named, and later calls fail at once") {
  const int leaver = GENERATE(0, 1);
  for (const JobOptions& job : as_processes(3)) {
    run(job, [&](Rank& me) {
      if (me.rank == leaver) _exit(0);
      RANK_BLAMES(attempt(me, {}), leaver, "call 1, allreduce(1 x float32, sum)", "host ", "pid ");
      RANK_BLAMES(barrier(me), leaver, "failed earlier: ");
      RANK_BLAMES(tutti_comm_status(me.comm), leaver);
    });
  }
}

TEST_CASE("a rank that is killed in mid-transfer is named by every survivor") {
  const std::string algorithm = GENERATE("direct", "ring", "tree");
  const Memory memory = GENERATE(Memory::heap, Memory::mapped);
  const Settings settings{{"algorithm", algorithm},
                          {"single_copy", algorithm == "ring" ? "1" : "0"}};
  for (const JobOptions& options : as_processes(5, patient + settings)) {
    if (!is_sampled()) continue;
    Job job(options, [&](Rank& me) { RANK_BLAMES(keep_reducing(me, {false, memory, memory}), 2); });
    job.await("under way", options.size);
    job.kill(2);
    job.finish();
  }
}

TEST_CASE("a rank that is killed before its links are made is named") {
  for (const JobOptions& options : as_processes(4)) {
    Job job(options, [](Rank& me) {
      me.signal("started");
      if (me.rank == 3) sleep_until_killed();
      me.await("killed");
      char byte = 0;
      if (me.rank == 0) RANK_BLAMES(tutti_send(me.comm, &byte, 1, TUTTI_INT8, 3, 0, {}, {}), 3);
      if (me.rank == 1) RANK_BLAMES(tutti_recv(me.comm, &byte, 1, TUTTI_INT8, 3, 0, {}, {}), 3);
      me.signal("tried");
      me.await("tried", 3);
      RANK_BLAMES(barrier(me), 3);
    });
    job.await("started", options.size);
    job.kill(3);
    job.wait(3);
    job.signal("killed");
    job.finish();
  }
}

TEST_CASE("survivors that exit as soon as they have the error are not blamed") {
  const std::string algorithm = GENERATE("ring", "halving", "direct");
  for (const JobOptions& job : as_processes(12, patient + Settings{{"algorithm", algorithm}})) {
    run(job, [](Rank& me) {
      if (me.rank == 7) _exit(0);
      // Some ranks start late, so they first connect to peers that have already exited.
      sleep_for(me.rank % 3 * 150ms);
      RANK_BLAMES(attempt(me, {.count = 1000}), 7);
      _exit(0);
    });
  }
}

TEST_CASE("what a rank sent before it exited still arrives") {
  for (const JobOptions& options : as_processes(2)) {
    Job job(options, [](Rank& me) {
      if (me.rank == 1) me.await("gone");
      check(me, {Operation::broadcast, 100});
      if (me.rank == 0) _exit(0);
      RANK_BLAMES(attempt(me, {Operation::broadcast, 100}), 0, "call 2");
    });
    CHECK(job.wait(0) == 0);
    job.signal("gone");
    job.finish();
  }
}

TEST_CASE("a rank that destroys the communicator too early is named, with its last call") {
  for (const JobOptions& job : on_each_transport(2, patient)) {
    run(job, [](Rank& me) {
      check(me, {});
      if (me.rank == 0) {
        RANK_BLAMES(barrier(me), 1, "call 2, barrier()", "destroyed", "call 1, allreduce");
        return me.signal("failed");
      }
      RANK_OK(me.destroy());
      me.await("failed");
    });
  }
}

TEST_CASE("a message to or from a dead rank fails alone") {
  for (const JobOptions& options : as_processes(3)) {
    Job job(options, [](Rank& me) {
      if (me.rank == 2) {
        for (const int peer : {0, 1}) receive(me, {peer, 0, 8});
        me.signal("linked");
        sleep_until_killed();
      }
      send(me, {2, 0, 8});
      Send large(me, {2, 1, 8 << 20});
      Receive awaited(me, {2, 2, 8});
      me.signal("linked");
      RANK_BLAMES(large.finish(), 2);
      RANK_BLAMES(awaited.finish(), 2);
      me.rank == 0 ? send(me, {1, 3, 1 << 20}) : receive(me, {0, 3, 1 << 20});
      RANK_OK(tutti_comm_status(me.comm));
    });
    job.await("linked", options.size);
    job.kill(2);
    job.finish();
  }
}

TEST_CASE("a death fails queued work, and reaches a rank that waits for nobody") {
  for (const JobOptions& job : as_processes(3)) {
    run(job, [](Rank& me) {
      if (me.rank == 2) {
        me.await("posted");
        _exit(0);
      }
      if (me.rank == 1) {
        while (tutti_comm_status(me.comm) == TUTTI_OK) sleep_for(1ms);
        RANK_BLAMES(tutti_comm_status(me.comm), 2);
        return;
      }
      const Trial trial(me.comm, {.operation = Operation::broadcast, .root = 2});
      std::vector<tutti_work*> works(3);
      for (tutti_work*& work : works) RANK_OK(trial.post(&work));
      Receive from_the_living(me, {1, 0, 8});
      me.signal("posted");
      for (tutti_work* work : works) RANK_BLAMES(finish(work), 2);
      RANK_BLAMES(from_the_living.finish(), 2);
    });
  }
}

TEST_CASE("a death spares the subcommunicators that the rank was not in") {
  for (const JobOptions& job : as_processes(4)) {
    run(job, [](Rank& me) {
      tutti_comm* part = nullptr;
      const ConfigPointer config = make_config({{"name", me.rank < 2 ? "low" : "high"}});
      RANK_OK(tutti_comm_split(me.comm, me.rank / 2, 0, config.get(), &part));
      me.meet("split");
      if (me.rank == 3) _exit(0);
      RANK_BLAMES(barrier(me), 3);
      if (me.rank < 2) check(me, {.count = 100'000}, {}, part);
      if (me.rank == 2) RANK_BLAMES(tutti_barrier(part, nullptr, nullptr), 1, "\"high\"");
      RANK_OK(tutti_comm_destroy(part));
    });
  }
}

TEST_CASE("a rank that is killed on another host is named, with its host") {
  if (!Hosts::available()) return;
  const Hosts hosts(3);
  Job job(across(hosts, 3, 6, patient),
          [](Rank& me) { RANK_BLAMES(keep_reducing(me), 4, "host host1"); });
  job.await("under way", 6);
  job.kill(4);
  job.finish();
}

}  // namespace
}  // namespace tutti::testing
