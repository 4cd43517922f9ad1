// Loading modules, falling back from one, and what they may keep for a buffer.
#include <catch2/catch.hpp>
#include <cstdlib>

#include "lib/control/transports.hpp"
#include "lib/modules/regions.hpp"
#include "tests/failures/faults.hpp"
#include "tests/transports/outputs.hpp"

namespace tutti::testing {
namespace {

using Catch::Contains;

// It needs every link of both lanes.
void talk_to_all(Rank& me) {
  check(me, {Operation::alltoall, 3000});
  int32_t token = me.rank;
  if (me.rank == 0) RANK_OK(tutti_send(me.comm, &token, 1, TUTTI_INT32, 1, 0, nullptr, nullptr));
  if (me.rank == 1) RANK_OK(tutti_recv(me.comm, &token, 1, TUTTI_INT32, 0, 0, nullptr, nullptr));
  RANK_CHECK(me.rank != 1 || token == 0);
}

JobOptions failing_in(const std::string& stage, const std::string& transports, int size = 2) {
  return {.size = size,
          .settings = {{"transports", transports}, {"algorithm", "direct"}, {"log", "info"}},
          .before_init = [=](Rank& me) {
            mark_warnings();
            if (me.rank > 0) setenv("FAULTY_STAGE", stage.c_str(), 1);
          }};
}

TEST_CASE("if either end fails at any stage, both fall back, with one warning that says why") {
  const std::string stage = GENERATE("open", "join", "has_room", "arm");
  const std::string next = GENERATE("tcp", "shm");
  Job job(failing_in(stage, FAULTY_MODULE "," + next, 3), talk_to_all);
  job.finish();
  for (int rank = 0; rank < 3; ++rank) {
    const std::vector<std::string> warnings = lines_with(job, rank, "warn");
    REQUIRE(warnings.size() == 1);
    CHECK_THAT(warnings[0], Contains("faulty cannot link") && Contains("fall back to " + next) &&
                                Contains("a fault in " + stage));
    CHECK(transport_used(job, rank, (rank + 1) % 3) == next);
  }
}

TEST_CASE("a path that swallows messages is given up") {
  JobOptions options = failing_in("none", FAULTY_MODULE ",tcp");
  options.settings["silence"] = "4";
  Job job(options, [](Rank& me) { check(me, {.count = 100}); });
  job.finish();
  CHECK_THAT(job.output(0), Contains("a test message did not pass within 2 s"));
  CHECK(transport_used(job, 0, 1) == "tcp");
}

TEST_CASE("with nothing to fall back to, the call fails and says why") {
  run(failing_in("join", FAULTY_MODULE), [](Rank& me) {
    RANK_FAILS(barrier(me), TUTTI_SYSTEM_ERROR, "no other transport is allowed", "rank 1 (host",
               "a fault in join");
  });
}

TEST_CASE("a module that one rank cannot start is passed over") {
  Job job(failing_in("make", FAULTY_MODULE ",tcp"), talk_to_all);
  job.finish();
  CHECK(lines_with(job, 0, "warn").empty());
  CHECK_THAT(job.output(1), Contains("faulty is unusable: a fault in make"));
  CHECK(transport_used(job, 0, 1) == "tcp");
}

TEST_CASE("a module gets its own settings, from a config or else from a variable") {
  run({.size = 1, .init = false}, [](Rank&) {
    const auto problem = [](const Config& config) {
      return survey_transports(tutti::Settings::resolve(&config)).front().problem;
    };
    const auto is_refused = [](Config config, const char* key) {
      try {
        config.set(key, "1");
      } catch (const Failure& failure) {
        return contains(failure.what(), "there is no setting");
      }
      return false;
    };
    Config config;
    RANK_CHECK(is_refused(config, "faulty_reason"));
    config.set("transports", FAULTY_MODULE);
    RANK_CHECK(is_refused(config, "faulty_raisin") && problem(config).empty());
    setenv("TUTTI_FAULTY_REASON", "from a variable", 1);
    RANK_CHECK(problem(config) == "from a variable", "{}", problem(config));
    config.set("Faulty_Reason", " from a config ");
    RANK_CHECK(problem(config) == "from a config", "{}", problem(config));
    config.set("faulty_reason", "");
    RANK_CHECK(problem(config).empty());
  });
}

TEST_CASE("a file that is no module for this release is refused") {
  using Case = std::pair<const char*, const char*>;
  const Case refused = GENERATE(
      Case{STALE_MODULE, "was built for version 0 of the transport interface"},
      Case{TUTTI_LIBRARY, "lacks tutti_module"}, Case{__FILE__ "/absent.so", "does not exist"});
  run({.settings = {{"transports", refused.first}}, .init = false},
      [&](Rank& me) { RANK_FAILS(me.init(), TUTTI_UNSUPPORTED, refused.second); });

  Job job({.settings = {{"transports", std::string(refused.first) + ",tcp"}}}, talk_to_all);
  job.finish();
  CHECK(lines_with(job, 0, refused.second).size() == 1);
}

TEST_CASE("the survey has the allowed transports first, and says why one is unusable") {
  run({.size = 1, .init = false}, [](Rank&) {
    Config config;
    config.set("transports", "TCP, " STALE_MODULE);
    const auto reports = survey_transports(tutti::Settings::resolve(&config));
    RANK_CHECK(reports.at(0).name == "tcp" && reports[0].allowed && reports[0].problem.empty());
    RANK_CHECK(reports.at(1).name == "stale" && contains(reports[1].problem, "version 0"));
    RANK_CHECK(reports.at(3).name == "shm" && !reports[3].allowed && reports[3].problem.empty());
  });
}

TEST_CASE("something is kept only for bytes within a lasting buffer, and only while it lasts") {
  using enum Regions::Origin;
  std::vector<std::byte> memory(1000);
  const std::span all(memory);
  Regions regions;
  int made = 0;
  const auto keep = [&](size_t begin, size_t size, const void* owner = nullptr) {
    return std::weak_ptr(regions.keep(all.subspan(begin, size), owner, [&](std::span<std::byte>) {
      return std::make_shared<int>(++made);
    }));
  };
  regions.add(all.subspan(100, 500), allocated);
  regions.add(all.subspan(200, 50), registered);
  regions.add(all.subspan(600, 100), registered);
  CHECK(keep(99, 10).expired());
  CHECK(keep(590, 11).expired());
  CHECK(keep(700, 1).expired());
  CHECK(made == 0);

  const auto whole = keep(100, 500);
  CHECK(keep(240, 20).lock() == whole.lock());
  CHECK(keep(240, 20, &made).lock() != whole.lock());
  const auto inner = keep(200, 50);
  const auto after = keep(600, 100);
  CHECK(made == 4);

  CHECK_FALSE(regions.remove(&all[100], registered));
  CHECK(regions.remove(&all[100], allocated));
  CHECK((whole.expired() && inner.expired() && keep(200, 50).expired() && !after.expired()));
  CHECK(regions.remove(&all[600], registered));
  CHECK(after.expired());
}

}  // namespace
}  // namespace tutti::testing
