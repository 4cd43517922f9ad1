// What a program may do from inside the library's callbacks.
#include <sys/syscall.h>

#include <catch2/catch.hpp>
#include <fstream>

#include "tests/failures/faults.hpp"

namespace tutti::testing {
namespace {

void check_that_nothing_blocks(const Rank& me) {
  const auto refused = [](tutti_status status) {
    RANK_FAILS(status, TUTTI_INVALID_ARGUMENT, "a callback must not block");
  };
  tutti_comm* other = nullptr;
  refused(barrier(me));
  refused(tutti_recv(me.comm, nullptr, 0, TUTTI_INT8, 0, 0, nullptr, nullptr));
  refused(tutti_comm_split(me.comm, 0, 0, nullptr, &other));
  refused(tutti_comm_shrink(me.comm, nullptr, &other));
  refused(tutti_comm_init(nullptr, &other));
  refused(tutti_comm_destroy(me.comm));
  me.signal("refused");
}

bool sleeps_in_poll(pid_t task) {
  long call = -1;
  std::ifstream(fmt::format("/proc/self/task/{}/syscall", task)) >> call;
  return call == SYS_ppoll;
}

// Runs `action` the first time that tutti calls the interrupt callback.
struct InterruptHook {
  void init(Rank& me) {
    const ConfigPointer config = make_config(me.settings);
    const auto ask = [](void* self) -> int {
      if (const auto once = std::exchange(static_cast<InterruptHook*>(self)->action, nullptr))
        once();
      return 0;
    };
    RANK_OK(tutti_config_set_interrupt(config.get(), ask, this));
    RANK_OK(tutti_comm_init(config.get(), &me.comm));
  }

  std::function<void()> action;
};

TEST_CASE("a call that would block is refused in every kind of callback") {
  const std::string kind = GENERATE("interrupt", "completion", "abort");
  CAPTURE(kind);
  run({.settings = patient, .init = false}, [&](Rank& me) {
    InterruptHook hook;
    hook.init(me);
    const tutti_callback try_to_block = [](void* rank, tutti_status, const char*) {
      check_that_nothing_blocks(*static_cast<Rank*>(rank));
    };
    tutti_work* work = nullptr;
    if (me.rank == 0 && kind == "interrupt") hook.action = [&] { check_that_nothing_blocks(me); };
    if (me.rank == 1 && kind == "interrupt") me.await("refused");
    RANK_OK(tutti_barrier(me.comm, nullptr, &work));
    if (kind == "completion") RANK_OK(tutti_work_on_done(work, try_to_block, &me));
    RANK_OK(finish(work));
    if (kind == "completion") me.await("refused", 2);
    check(me, {});
    if (kind == "abort") {
      RANK_OK(tutti_comm_on_abort(me.comm, try_to_block, &me));
      me.meet("ready");
      RANK_OK(tutti_comm_abort(me.comm, "enough"));
      me.await("refused", 2);
    }
  });
}

// Tagged [slow] to keep it out of sanitizer builds: ThreadSanitizer reports any call of the library
// in a signal handler.
TEST_CASE("a signal handler cannot wait for the call that it has interrupted", "[slow]") {
  Job job({.settings = patient}, [](Rank& me) {
    static Rank* rank;
    rank = &me;
    check(me, {});
    if (me.rank == 0) {
      signal(SIGUSR1, [](int) {
        RANK_FAILS(barrier(*rank), TUTTI_INVALID_ARGUMENT, "signal handler");
        RANK_FAILS(tutti_comm_destroy(rank->comm), TUTTI_INVALID_ARGUMENT, "signal handler");
        rank->signal("refused");
      });
      // The signal comes while the wait sleeps, when its thread holds no lock.
      std::thread([self = pthread_self(), task = gettid()] {
        while (!sleeps_in_poll(task)) sleep_for(1ms);
        pthread_kill(self, SIGUSR1);
      }).detach();
    } else {
      me.await("refused");
    }
    check(me, {});
  });
  job.finish();
}

TEST_CASE(
    "while the interrupt callback runs, the call that it interrupts stays intact and can finish") {
  run({.settings = patient, .init = false}, [](Rank& me) {
    InterruptHook hook;
    hook.init(me);
    const Trial nested(me.comm, {.operation = Operation::alltoallv, .count = 300, .seed = 2});
    tutti_work* work = nullptr;
    if (me.rank == 0) {
      hook.action = [&] {
        RANK_OK(nested.post(&work));
        RANK_FAILS(tutti_work_wait(work), TUTTI_INVALID_ARGUMENT, "callback");
        me.signal("posted");
        std::thread([&] { RANK_OK(finish(work)); }).join();
      };
    } else {
      me.await("posted");
    }
    check(me, {.operation = Operation::allgatherv, .count = 5000});
    if (me.rank == 1) RANK_OK(nested.post());
    nested.verify();
  });
}

}  // namespace
}  // namespace tutti::testing
