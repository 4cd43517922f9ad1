// tutti-tune, and the file that it writes for the `tuning` setting.
#include <catch2/catch.hpp>
#include <nlohmann/json.hpp>

#include "tests/support/trial.hpp"
#include "tests/tools/program.hpp"

namespace tutti::testing {
namespace {

using Catch::Contains;

// A file of version 1, as that version's tutti-tune lays it out.
const std::string slow_links = R"({
  "version": 1,
  "cache.latency": 1e-09,
  "cache.send": 1e-09,
  "cache.receive": 1e-09,
  "cache.bandwidth": 10.0,
  "turn": 1e-09
}
)";

TEST_CASE("tutti-tune measures the links that the job has, and a later job reads its file") {
  const Folder folder;
  const Outcome outcome = run_script(folder, R"(set -e
    TUTTI_TRANSPORTS=tcp tutti-run -n 3 tutti-tune tcp.json
    tutti-run -n 1 tutti-tune alone.json
    TUTTI_TUNING=tcp.json tutti-run -n 2 allreduce_perf -b 8 -e 8 -n 1)");
  INFO(outcome.err);
  REQUIRE(outcome.status == 0);
  const auto tcp = nlohmann::json::parse(folder.read("tcp.json"));
  const auto alone = nlohmann::json::parse(folder.read("alone.json"));
  CHECK(tcp["version"] == 1);
  CHECK(tcp["loopback.bandwidth"] != alone["loopback.bandwidth"]);
  CHECK(tcp["network.bandwidth"] == alone["network.bandwidth"]);
  CHECK(tcp["copy"] != alone["copy"]);

  const Outcome unwritable = run_script(folder, "tutti-tune absent/file.json");
  CHECK(unwritable.status == 1);
  CHECK_THAT(unwritable.err, Contains("absent/file.json"));
}

// With very low bandwidth, even a tiny allreduce is worth splitting into blocks.
TEST_CASE("a tuning file changes what auto picks") {
  const Folder folder;
  folder.write("slow.json", slow_links);
  const std::string plan = "tutti-info plan allreduce -n 8 -b 64";
  const Outcome untuned = run_script(folder, plan);
  const Outcome tuned = run_script(folder, "TUTTI_TUNING=slow.json " + plan);
  CHECK_THAT(untuned.out, Contains("blocks: 1 in all"));
  CHECK_THAT(tuned.out, Contains("blocks: 8 in all"));
}

TEST_CASE("ranks agree on a tuning file by what it says, however it was saved") {
  const Folder folder;
  folder.write("0.json", slow_links);
  folder.write(
      "1.json",
      "\xef\xbb\xbf// the old cluster\r\n\r\n{\"TURN\": 1E-9, \"Cache.Bandwidth\": 10,\r\n"
      "\"cache.latency\": 1e-9, \"cache.send\": 1e-9, \"cache.receive\": 1e-9, \"Version\": 1}");
  run({.init = false}, [&](Rank& me) {
    me.settings["tuning"] = folder.path(fmt::format("{}.json", me.rank));
    RANK_OK(me.init());
    check(me, {.count = 1000});
    RANK_OK(me.destroy());
    if (me.rank == 1) me.settings.erase("tuning");
    RANK_FAILS(me.init(), TUTTI_MISMATCH, "tuning");
  });
}

// Without a file, the links of a module get other constants than the defaults.
TEST_CASE("a tuning file that keeps every default is still a tuning file") {
  const Folder folder;
  folder.write("defaults.json", R"({"version": 1})");
  run({.init = false}, [&](Rank& me) {
    if (me.rank == 0) me.settings["tuning"] = folder.path("defaults.json");
    RANK_FAILS(me.init(), TUTTI_MISMATCH, "tuning=none");
  });
}

TEST_CASE("a bad tuning file is refused with its name and the cause") {
  const Folder folder;
  const std::vector<std::pair<std::string, std::string>> files{
      {"", "not JSON"},
      {"[1]", "version"},
      {R"({"version": 2})", "version"},
      {R"({"version": 1, "cache.speed": 1})", "cache.speed"},
      {R"({"version": 1, "copy": 0})", "copy must be a positive number"},
      {R"({"version": 1, "copy": "fast"})", "copy must be a positive number"},
      {R"({"version": 1, "copy": 1e999})", "not JSON"},
      {std::string(20'000, ' '), "16 KiB"}};
  run({.size = 1, .init = false}, [&](Rank&) {
    const auto use = [&](const std::string& name) {
      return tutti_config_set(make_config({}).get(), "tuning", folder.path(name).c_str());
    };
    RANK_FAILS(use("absent.json"), TUTTI_INVALID_ARGUMENT, "absent.json", "No such file");
    RANK_FAILS(use(""), TUTTI_INVALID_ARGUMENT, "Is a directory");
    for (const auto& [text, cause] : files) {
      folder.write("bad.json", text);
      RANK_FAILS(use("bad.json"), TUTTI_INVALID_ARGUMENT, "bad.json", cause);
    }
  });
}

}  // namespace
}  // namespace tutti::testing
