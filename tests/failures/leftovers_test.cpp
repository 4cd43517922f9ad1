// A job that is killed must leave no process, file or shared memory behind.
#include <sched.h>
#include <sys/mount.h>

#include <catch2/catch.hpp>

#include "tests/support/dice.hpp"
#include "tests/support/hosts.hpp"
#include "tests/tools/program.hpp"

namespace tutti::testing {
namespace {

// Gives the job its own /dev/shm and System V IPC, so that other processes' segments are not
// mistaken for the job's.
void isolate_shared_memory() {
  RANK_CHECK(unshare(CLONE_NEWNS | CLONE_NEWIPC) == 0 &&
             mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
             mount("tmpfs", "/dev/shm", "tmpfs", 0, nullptr) == 0);
}

TEST_CASE("a job whose launcher or ranks are killed at random moments leaves nothing") {
  if (!Hosts::available()) return;
  const Folder folder;
  Dice dice(11);
  for (int round = 0; round < 12; ++round) {
    const std::string victims = dice.pick<std::string>({"$launcher", "$rank", "$rank $launcher"});
    // Every process of the job inherits the lock, which is free once the last has gone.
    const std::string script = fmt::format(
        R"(mkdir home{0} && cd home{0} && export TMPDIR=$PWD HOME=$PWD TUTTI_TRANSPORTS={1}
           exec 9>../lock; flock 9; : >../pids
           tutti-run -n 3 --grace 0.2 sh -c 'echo $$ >>../pids
               exec allreduce_perf -b 1M -e 1M -n 1000000' >&2 & launcher=$!
           exec 9>&-
           until read rank <../pids; do sleep 0.001; done
           sleep {2}; kill -KILL {3} || echo ended too soon
           flock -w 30 ../lock true || echo a process is left
           find . /dev/shm -mindepth 1; tail -n +2 /proc/sysvipc/shm)",
        round, round % 2 == 0 ? "shm" : "tcp", 0.001 * (1 << dice.below(9)), victims);
    const Outcome outcome = Script(folder, script, isolate_shared_memory).finish();
    INFO(script << '\n' << outcome.err);
    CHECK(outcome.status == 0);
    CHECK(outcome.out.empty());
  }
}

}  // namespace
}  // namespace tutti::testing
