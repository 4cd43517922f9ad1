// tutti_comm_abort: which waits it ends, and the errors that they return.
#include <catch2/catch.hpp>
#include <future>

#include "tests/failures/faults.hpp"

namespace tutti::testing {
namespace {

TEST_CASE("an abort from another thread ends a wait for a stopped peer, and all get the reason") {
  for (const JobOptions& options : as_processes(4)) {
    Job job(options, [](Rank& me) {
      std::jthread watchdog([&] {
        if (me.rank != 0) return;
        me.await("stopped");
        RANK_OK(tutti_comm_abort(me.comm, "the watchdog fired"));
      });
      const Memory memory = me.rank % 2 == 0 ? Memory::mapped : Memory::heap;
      RANK_FAILS(keep_reducing(me, {false, memory, memory}), TUTTI_ABORTED, "rank 0 (host",
                 "the watchdog fired");
    });
    job.await("under way", options.size);
    job.stop(2);
    job.signal("stopped");
    for (const int rank : {0, 1, 3}) CHECK(job.wait(rank) == 0);
    job.resume(2);
    job.finish();
  }
}

TEST_CASE("a thread's abort releases the ranks in a call, and its callbacks wake the others") {
  const std::string transport = GENERATE("shm", "tcp");
  const Settings settings = patient + Settings{{"transports", transport}};
  run({.size = 5, .settings = settings, .threads = true}, [](Rank& me) {
    std::promise<std::string> woken;
    const tutti_callback wake = [](void* promise, tutti_status status, const char* text) {
      RANK_CHECK(status == TUTTI_ABORTED);
      static_cast<std::promise<std::string>*>(promise)->set_value(text);
    };
    RANK_OK(tutti_comm_on_abort(me.comm, wake, &woken));
    me.meet("registered");
    if (me.rank == 0) {
      sleep_for(50ms);
      RANK_OK(tutti_comm_abort(me.comm, "division by zero"));
    } else if (me.rank == 1) {
      char byte = 0;
      RANK_FAILS(tutti_recv(me.comm, &byte, 1, TUTTI_INT8, 4, 0, nullptr, nullptr), TUTTI_ABORTED,
                 "division by zero");
    } else if (me.rank < 4) {
      RANK_FAILS(attempt(me, {.count = 500'000}), TUTTI_ABORTED, "division by zero");
    }
    RANK_CHECK(contains(woken.get_future().get(), "division by zero"));
    RANK_FAILS(tutti_comm_status(me.comm), TUTTI_ABORTED, "division by zero");
    RANK_OK(me.destroy());
  });
}

TEST_CASE("a rank that aborts and exits at once still gives its reason") {
  const bool linked = GENERATE(false, true);
  for (const JobOptions& job : as_processes(9)) {
    run(job, [&](Rank& me) {
      if (linked) check(me, {});
      me.meet("ready");
      if (me.rank == 4) {
        RANK_OK(tutti_comm_abort(me.comm, "bad batch"));
      } else {
        RANK_FAILS(attempt(me, {}), TUTTI_ABORTED, "rank 4 (host", "bad batch");
      }
      _exit(0);
    });
  }
}

TEST_CASE("the first abort's reason is kept, and its control characters are escaped") {
  run({.settings = patient}, [](Rank& me) {
    const std::string reason = "{} %s\n\x1b[2J" + std::string(100'000, 'x');
    if (me.rank == 0) RANK_OK(tutti_comm_abort(me.comm, reason.c_str()));
    RANK_FAILS(barrier(me), TUTTI_ABORTED, "{} %s\\x0a\\x1b[2Jxxx");
    RANK_OK(tutti_comm_abort(me.comm, "second thoughts"));
    RANK_FAILS(barrier(me), TUTTI_ABORTED, "failed earlier: ", "{} %s");
  });
}

TEST_CASE("a reader that resumes after its sender gave up does not take the buffer's new bytes") {
  const Memory memory = GENERATE(Memory::heap, Memory::mapped);
  const Call call{Operation::scatter, 1 << 18};  // Large enough to be lent.
  Job job({.settings = patient + Settings{{"single_copy", "1"}}}, [&](Rank& me) {
    check(me, call, {false, memory, memory});
    const Trial trial(me.comm, call, {false, memory, memory});
    if (me.rank == 1) {
      std::raise(SIGSTOP);
      if (trial.post() == TUTTI_OK) trial.verify();
      RANK_FAILS(barrier(me), TUTTI_ABORTED, "gave up");
      return me.signal("over");
    }
    me.await("stopped");
    tutti_work* work = nullptr;
    RANK_OK(trial.post(&work));
    sleep_for(50ms);
    RANK_OK(tutti_comm_abort(me.comm, "gave up"));
    finish(work);
    trial.spoil();
    me.signal("spoilt");
    me.await("over");
  });
  job.await_stop(1);
  job.signal("stopped");
  job.await("spoilt");
  job.resume(1);
  job.finish();
}

}  // namespace
}  // namespace tutti::testing
