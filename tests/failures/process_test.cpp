// The library inside an application that uses signals and forks.
#include <sys/time.h>
#include <sys/wait.h>

#include <atomic>
#include <catch2/catch.hpp>

#include "tests/failures/faults.hpp"
#include "tests/support/messages.hpp"

namespace tutti::testing {
namespace {

std::atomic<int> alarms;

// The handler has no SA_RESTART, so each alarm interrupts a system call.
void start_alarms(Rank& /*me*/) {
  struct sigaction action {};
  action.sa_handler = [](int) { ++alarms; };
  const itimerval often{{0, 300}, {0, 300}};
  RANK_CHECK(sigaction(SIGALRM, &action, nullptr) == 0 && setitimer(ITIMER_REAL, &often, {}) == 0);
}

TEST_CASE("a storm of signals disturbs neither init, calls, waits nor destroy") {
  for (JobOptions job : on_each_transport(2)) {
    job.before_init = start_alarms;
    run(job, [](Rank& me) {
      for (int round = 0; round < 10; ++round) {
        if (me.rank == round % 2) sleep_for(round == 0 ? 300ms : 5ms);
        check(me, {.count = size_t{1} << 2 * round});
        Receive incoming(me, {1 - me.rank, 0, 1 << 20, round});
        send(me, {1 - me.rank, 0, 1 << 20, round});
        RANK_OK(incoming.finish());
      }
      RANK_CHECK(alarms > 10);
    });
  }
}

TEST_CASE("signals neither shorten nor extend a timeout") {
  run({.before_init = start_alarms}, [](Rank& me) {
    if (me.rank == 0) {
      const Timer timer;
      RANK_FAILS(attempt(me, {}, {}, {.timeout = 0.5}), TUTTI_TIMEOUT, "rank 1 (host");
      RANK_CHECK(timer.seconds() >= 0.5);
    }
    me.meet("timed out");
    RANK_FAILS(barrier(me), TUTTI_TIMEOUT);
  });
}

TEST_CASE("the library takes no signal, and leaves every handler alone") {
  for (const JobOptions& job : as_processes(2)) {
    run(job, [](Rank& me) {
      const Trial trial(me.comm, {.count = 100'000});
      tutti_work* work = nullptr;
      RANK_OK(trial.post(&work));
      RANK_OK(finish(work));
      for (const int number : {SIGPIPE, SIGINT, SIGTERM, SIGCHLD, SIGALRM, SIGUSR1}) {
        RANK_CHECK(std::signal(number, SIG_DFL) == SIG_DFL);
      }
      // If a thread of the library had this signal unblocked, the signal would end the process.
      sigset_t one;
      sigemptyset(&one);
      sigaddset(&one, SIGUSR1);
      pthread_sigmask(SIG_BLOCK, &one, nullptr);
      kill(getpid(), SIGUSR1);
      check(me, {});
      RANK_CHECK(sigwaitinfo(&one, nullptr) == SIGUSR1);
    });
  }
}

TEST_CASE("writing to a dead rank is an error, not a SIGPIPE") {
  for (const JobOptions& options : as_processes(2)) {
    Job job(options, [](Rank& me) {
      check(me, {});
      me.signal("linked");
      me.await("killed");
      tutti_status status = TUTTI_OK;
      while (status == TUTTI_OK) status = attempt(me, {Operation::broadcast, 1000});
      RANK_BLAMES(status, 1);
    });
    job.await("linked", 2);
    job.kill(1);
    job.wait(1);
    job.signal("killed");
    job.finish();
  }
}

void run_child(const std::function<void()>& body) {
  const pid_t child = fork();
  if (child == 0) {
    body();
    // The leak check would report what the parent's other threads hold.
    sanitized ? _exit(0) : std::exit(0);
  }
  int status = -1;
  RANK_CHECK(waitpid(child, &status, 0) == child && status == 0, "status {}", status);
}

TEST_CASE("a child that exits, runs a program or uses the communicator does not harm the job",
          "[forks]") {
  for (const JobOptions& job : as_processes(3)) {
    run(job, [](Rank& me) {
      for (uint64_t round = 0; round < 9; ++round) {
        const Trial trial(me.comm, {.count = 300'000, .seed = round}, {.in = Memory::mapped});
        tutti_work* work = nullptr;
        RANK_OK(trial.post(&work));
        run_child([&] {
          if (round % 3 == 0) execlp("true", "true", nullptr);
          if (round % 3 != 1) return;
          RANK_FAILS(barrier(me), TUTTI_INVALID_ARGUMENT, "fork");
          tutti_comm_abort(me.comm, "only the child");
          tutti_comm_destroy(me.comm);
        });
        RANK_OK(finish(work));
        trial.verify();
      }
    });
  }
}

TEST_CASE("a child that lives on does not hide its parent's death", "[forks]") {
  const bool linked = GENERATE(false, true);
  for (const JobOptions& options : as_processes(2)) {
    Job job(options, [&](Rank& me) {
      if (linked) check(me, {});
      if (me.rank == 0) {
        RANK_BLAMES(barrier(me), 1);
        return me.signal("named");
      }
      if (fork() != 0) sleep_until_killed();
      alarm(60);
      me.signal("forked");
      me.await("named");
      me.signal("outlived");
      _exit(0);
    });
    job.await("forked");
    job.kill(1);
    job.finish();
    job.await("outlived");
  }
}

}  // namespace
}  // namespace tutti::testing
