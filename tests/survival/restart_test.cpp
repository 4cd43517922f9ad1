// tutti-run --restart, with examples/survive.cpp and freezing.c as its programs.
#include <catch2/catch.hpp>

#include "tests/tools/program.hpp"

namespace tutti::testing {
namespace {

using Catch::Contains;

TEST_CASE("tutti-run replaces a rank that is killed, and the job succeeds") {
  const Outcome outcome = run_script(Folder(), "tutti-run -n 3 --restart 2 " SURVIVE_EXAMPLE);
  CHECK(outcome.status == 0);
  CHECK_THAT(outcome.out, Contains("rank 2 is back") && Contains("3 ranks, the slope is 3.00"));
  CHECK_THAT(outcome.err, Contains("rank 2 was killed") && Contains("it is started again"));
}

// The ranks run under a shell, as they do under a wrapper script.
Outcome run_freezing(const std::string& options, const std::string& mode) {
  const Folder folder;
  folder.write("ssh", R"(exec sh -c "$2")");
  return run_script(folder, "TUTTI_SILENCE=3 tutti-run --ssh 'sh ssh' --address 127.0.0.1 " +
                                options + " sh -c 'freezing " + mode + "; exit $?'");
}

TEST_CASE("a frozen rank that the job has left out is ended and replaced, on any host") {
  const std::string ranks = GENERATE("-n 3", "--hosts a:2,b");
  const Outcome outcome = run_freezing(ranks + " --restart 1", "wait");
  INFO(outcome.err);
  CHECK(outcome.status == 0);
  CHECK(sorted_lines(outcome.out) ==
        std::vector<std::string>{"rank 0 finished", "rank 1 finished", "rank 2 finished"});
  CHECK_THAT(outcome.err, Contains("the job has left it out") && Contains("it is started again"));
}

TEST_CASE("a frozen rank that the job has left out does not block the job's end") {
  const std::string options = GENERATE("-n 3 --restart 0", "--hosts a:2,b --restart 1");
  const Outcome outcome = run_freezing(options, "finish");
  INFO(outcome.err);
  CHECK_THAT(outcome.out, Contains("rank 0 finished") && Contains("rank 1 finished"));
  CHECK_THAT(outcome.err, Contains("rank 2") && Contains("was killed by signal 9"));
}

TEST_CASE("a rank that has destroyed its communicator is left to finish") {
  const Outcome outcome = run_freezing("-n 3 --restart 1", "leave");
  INFO(outcome.err);
  CHECK(outcome.status == 0);
  CHECK_THAT(outcome.out, Contains("left, and finished"));
}

// Each rank writes to its contacts file, as the library does when it has joined.
constexpr const char* rank_1_fails = R"( sh -c 'echo joined >$TUTTI_CONTACTS
    if [ $TUTTI_RANK = 1 ]; then echo $TUTTI_SURVIVE$TUTTI_REJOIN >>starts; exit 7; fi
    until grep -q "goes on" err; do sleep 0.01; done; echo finished' 2>err)";

TEST_CASE("when its restarts are spent a rank stays lost, and the others finish") {
  const int restarts = GENERATE(0, 2);
  const Folder folder;
  const Outcome outcome =
      run_script(folder, "tutti-run -n 2 --restart " + std::to_string(restarts) + rank_1_fails);
  CHECK(outcome.status == 7);
  CHECK(outcome.out == "finished\n");
  CHECK(folder.read("starts") == (restarts == 0 ? "10\n" : "10\n11\n11\n"));
}

TEST_CASE("a rank that fails before it has joined ends the job, even with --restart") {
  const Outcome outcome = run_script(
      Folder(),
      "tutti-run -n 2 --grace 0 --restart 5 sh -c '[ $TUTTI_RANK = 1 ] && exit 7; sleep 600'");
  CHECK(outcome.status == 7);
  CHECK_THAT(outcome.err, !Contains("started again"));
}

}  // namespace
}  // namespace tutti::testing
