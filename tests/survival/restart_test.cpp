// tutti-run --restart, with the example of training as its program.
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
