// tutti_comm_shrink, with and without `survive`.
#include <catch2/catch.hpp>

#include "tests/survival/survivors.hpp"

namespace tutti::testing {
namespace {

// Replaces the rank's communicator with the shrunk one, and uses that.
void shrink(Rank& me, int rank, int size) {
  tutti_comm* part = nullptr;
  RANK_OK(tutti_comm_shrink(me.comm, nullptr, &part));
  me.destroy();
  me.comm = part;
  RANK_CHECK(tutti_comm_rank(part) == rank && tutti_comm_size(part) == size, "not {} of {}",
             tutti_comm_rank(part), tutti_comm_size(part));
  check(me, {.operation = Operation::allgather, .count = 1000});
}

TEST_CASE("shrink renumbers the ranks that are left, again and again") {
  const bool survives = GENERATE(false, true);
  for (const JobOptions& job : as_processes(5, patient + (survives ? surviving : Settings()))) {
    run(job, [&](Rank& me) {
      if (me.rank == 0 || me.rank == 2) _exit(0);
      // Not every rank has met the loss, and one is late.
      if (me.rank == 1 && !survives) RANK_FAILS(barrier(me), TUTTI_PEER_LOST);
      if (me.rank == 3) sleep_for(150ms);
      shrink(me, me.rank == 1 ? 0 : me.rank - 2, 3);
      me.signal("shrunk");
      me.await("shrunk", 3);
      if (me.rank != 4) _exit(0);
      RANK_FAILS(barrier(me), survives ? TUTTI_OK : TUTTI_PEER_LOST);
      shrink(me, 0, 1);
    });
  }
}

TEST_CASE("shrink after an abort keeps all who call it, and threads may") {
  for (const JobOptions& job : on_each_transport(3, patient)) {
    run(job, [](Rank& me) {
      if (me.rank == 1) RANK_OK(tutti_comm_abort(me.comm, "this rank leaves"));
      RANK_FAILS(barrier(me), TUTTI_ABORTED);
      if (me.rank != 1) shrink(me, me.rank / 2, 2);
    });
  }
}

TEST_CASE("shrink leaves out a stopped rank, which is told so") {
  Job job({.size = 3, .settings = {{"silence", short_setting}}}, [](Rank& me) {
    me.meet("started");
    if (me.rank == 1) raise(SIGSTOP);
    me.await("stopped");
    tutti_comm* part = nullptr;
    if (me.rank == 1) {
      RANK_FAILS(tutti_comm_shrink(me.comm, nullptr, &part), TUTTI_PEER_LOST, "is fenced");
    } else {
      RANK_OK(tutti_comm_shrink(me.comm, nullptr, &part));
      RANK_CHECK(tutti_comm_size(part) == 2);
      check(me, {}, {}, part);
      RANK_OK(tutti_comm_destroy(part));
      me.signal("shrunk");
    }
    me.meet("over");
  });
  job.await_stop(1);
  job.signal("stopped");
  job.await("shrunk", 2);
  job.resume(1);
  job.finish();
}

TEST_CASE("shrink names a running rank that does not call it") {
  run({.size = 2, .settings = {{"timeout", short_setting}}}, [](Rank& me) {
    tutti_comm* part = nullptr;
    if (me.rank == 0) {
      RANK_FAILS(tutti_comm_shrink(me.comm, nullptr, &part), TUTTI_TIMEOUT, "rank 1 (",
                 "has not called it");
    }
    me.meet("over");
  });
}

}  // namespace
}  // namespace tutti::testing
