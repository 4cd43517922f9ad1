// Jobs that only environment variables describe, and processes that no launcher has started.
#include <catch2/catch.hpp>

#include "tests/bootstrap/checks.hpp"
#include "tests/tools/program.hpp"

namespace tutti::testing {
namespace {

void expect_refusal(const Settings& variables, const std::vector<std::string>& phrases) {
  run({.size = 1, .init = false}, [&](Rank& me) {
    launch_with(me, variables);
    for (const std::string& phrase : phrases) RANK_FAILS(me.init(), TUTTI_INVALID_ARGUMENT, phrase);
  });
}

TEST_CASE("with no launcher a process is a group of one, unless it is strict") {
  const Settings harmless =
      GENERATE(Settings{}, Settings{{"WORLD_SIZE", "1"}}, Settings{{"MLX_RANK", "0"}},
               Settings{{"RANK", ""}, {"WORLD_SIZE", ""}},
               Settings{{"MASTER_ADDR", "localhost"}, {"MASTER_PORT", "29500"}},
               Settings{{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "4"}});
  run({.size = 1, .init = false}, [&](Rank& me) {
    launch_with(me, harmless);
    RANK_OK(me.init());
    check_group(me.comm, 0, 1, 5);
    tutti_comm* strict = nullptr;
    RANK_FAILS(tutti_comm_init(make_config({{"strict", "1"}}).get(), &strict),
               TUTTI_INVALID_ARGUMENT, "strict", "launcher");
  });
}

TEST_CASE("variables that show several ranks and no root address are an error") {
  expect_refusal({{"RANK", "1"}, {"WORLD_SIZE", "2"}}, {"address", "MASTER_ADDR"});
  expect_refusal({{"RANK", "0"}, {"WORLD_SIZE", "2"}, {"MASTER_ADDR", "localhost"}},
                 {"address", "MASTER_PORT"});
  expect_refusal({{"TUTTI_RANK", "0"}, {"TUTTI_SIZE", "2"}}, {"address"});
  expect_refusal({{"WORLD_SIZE", "4"}}, {"address", "RANK"});
  expect_refusal({{"RANK", "3"}}, {"address", "WORLD_SIZE"});
  expect_refusal({{"MLX_RANK", "1"}}, {"address", "MLX_HOSTFILE"});
  expect_refusal({{"MLX_RANK", "0"}, {"MLX_WORLD_SIZE", "2"}}, {"address", "NCCL_HOST_IP"});
  expect_refusal({{"FLUX_TASK_RANK", "0"}, {"FLUX_JOB_SIZE", "2"}}, {"address", "PMI server"});
  expect_refusal({{"PMI_RANK", "0"}, {"PMI_SIZE", "2"}}, {"address", "PMI_FD"});
  expect_refusal({{"PMI_ID", "0"}, {"PMI_PORT", "localhost:1"}}, {"address", "-pmi-port"});
  expect_refusal({{"OMPI_COMM_WORLD_SIZE", "2"}}, {"address", "PMIX"});
  expect_refusal({{"SLURM_PROCID", "1"}, {"SLURM_STEP_NUM_TASKS", "2"}}, {"address", "NODELIST"});
}

TEST_CASE("a launcher's bad value is quoted") {
  expect_refusal({{"RANK", "one"}, {"WORLD_SIZE", "2"}}, {"RANK is \"one\""});
  expect_refusal({{"RANK", "0"}, {"WORLD_SIZE", "0"}}, {"WORLD_SIZE is \"0\""});
  expect_refusal({{"RANK", "2"}, {"WORLD_SIZE", "2"}}, {"rank is 2, but size is 2"});
  expect_refusal(
      {{"RANK", "1"}, {"WORLD_SIZE", "2"}, {"MASTER_ADDR", "a"}, {"MASTER_PORT", "70000"}},
      {"MASTER_PORT=70000"});
}

TEST_CASE("RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT form a group") {
  const std::string host = GENERATE("127.0.0.1", " LocalHost\r");
  const auto launch = [&](Rank& me) {
    launch_with(me, {{"RANK", std::to_string(me.rank)},
                     {"WORLD_SIZE", "3\n"},
                     {"MASTER_ADDR", host},
                     {"MASTER_PORT", port_of(me)},
                     {"TUTTI_STRICT", "1"}});
  };
  run({.size = 3, .before_init = launch}, check_job);
}

TEST_CASE("settings win over a launcher, which fills in the rest") {
  run({.size = 2, .init = false}, [](Rank& me) {
    const Settings given = me.settings;
    launch_with(me, {{"RANK", std::to_string(1 - me.rank)},
                     {"WORLD_SIZE", "2"},
                     {"MASTER_ADDR", "localhost"},
                     {"MASTER_PORT", port_of(me)}});
    me.settings = {{"rank", given.at("rank")}};
    RANK_OK(me.init());
    check_job(me);
    RANK_OK(me.destroy());

    setenv("MASTER_PORT", "none", 1);
    me.settings = {{"address", given.at("address")}};
    RANK_OK(me.init());
    check_group(me.comm, 1 - me.rank, 2);
  });
}

TEST_CASE("MLX_RANK and MLX_HOSTFILE form a group") {
  const Folder folder;
  const ReservedPort port;
  const std::string first = port.address();
  const std::string text =
      GENERATE(as<std::string>(), R"([["@"], ["127.0.0.1:2"], ["127.0.0.1:3"]])",
               "\xef\xbb\xbf[\r\n\r\n  [\" @\", \"127.0.0.1:4\"], // two links\r\n"
               "  [\"127.0.0.1:2\", \"127.0.0.1:5\"],\r\n  [\"[::1]:3\"]\r\n]\r\n");
  folder.write("hosts", std::string(text).replace(text.find('@'), 1, first));
  const auto launch = [&](Rank& me) {
    launch_with(me,
                {{"MLX_RANK", std::to_string(me.rank)}, {"MLX_HOSTFILE", folder.path("hosts")}});
  };
  run({.size = 3, .before_init = launch}, check_job);
}

TEST_CASE("mlx.launch gives a ring of one an empty hostfile") {
  const Folder folder;
  folder.write("hosts", "\n");
  const auto launch = [&](Rank& me) {
    launch_with(me, {{"MLX_RANK", "0"}, {"MLX_HOSTFILE", folder.path("hosts")}});
  };
  run({.size = 1, .before_init = launch}, check_job);
}

TEST_CASE("mlx.launch's variables for NCCL form a group") {
  const auto launch = [](Rank& me) {
    launch_with(me, {{"MLX_RANK", std::to_string(me.rank)},
                     {"MLX_WORLD_SIZE", "2"},
                     {"NCCL_HOST_IP", "127.0.0.1"},
                     {"NCCL_PORT", port_of(me)}});
  };
  run({.size = 2, .before_init = launch}, check_job);
}

TEST_CASE("a rank's child is refused at once, unless it chooses a job of its own") {
  const Folder folder;
  const Outcome outcome = run_script(folder, R"(
    TUTTI_TIMEOUT=20 tutti-run -n 2 bash -c "member 'inside=! member sum' \
      'inside=TUTTI_RANK=0 TUTTI_SIZE=1 member sum' 'inside=TUTTI_NAME=children member sum'; true")");
  INFO(outcome.out << outcome.err);
  CHECK(outcome.status == 0);
  const auto count = [&](const char* phrase) {
    return std::ranges::count_if(lines_of(outcome.out),
                                 [&](const std::string& line) { return contains(line, phrase); });
  };
  CHECK(count("which is already rank 0 of 2") == 1);
  CHECK(count("which is already rank 1 of 2") == 1);
  CHECK(count("0/1=0") == 2);
  CHECK(count("/2=1") == 8);
}

TEST_CASE(
    "once a rank has no communicator, its child may meet the others', or else soon says why not") {
  const Folder folder;
  const Outcome outcome = run_script(folder, R"(
    tutti-run -n 2 member sum 'run=member sum' sum 'run=[ $RANK = 0 ] || ! TUTTI_TIMEOUT=0.2 member sum')");
  INFO(outcome.out << outcome.err);
  CHECK(outcome.status == 0);
  CHECK(std::ranges::count(lines_of(outcome.out), "1/2=1") == 3);
  CHECK_THAT(outcome.out, Catch::Contains("timed out") && Catch::Contains("already rank 1 of 2"));
}

TEST_CASE("a rank of another job at the same MASTER_PORT is turned away") {
  run({.size = 3, .init = false}, [](Rank& me) {
    const std::string port = port_of(me);
    launch_with(me, {{"RANK", me.rank == 0 ? "0" : "1"},
                     {"WORLD_SIZE", "2"},
                     {"MASTER_ADDR", "localhost"},
                     {"MASTER_PORT", port},
                     {"SLURM_JOB_ID", me.rank == 2 ? "8" : "7"}});
    if (me.rank == 2) {
      me.settings["timeout"] = "0.3";
      do RANK_FAILS(me.init(), TUTTI_TIMEOUT, "rank 0");
      while (!contains(tutti_last_error(), "the same job id"));
      return me.signal("turned away");
    }
    if (me.rank == 1) me.await("turned away");
    RANK_OK(me.init());
    check_group(me.comm, me.rank, 2);
  });
}

TEST_CASE("a bad MLX_HOSTFILE is named, with its fault") {
  const Folder folder;
  const auto refused = [&](const std::string& text, const std::string& phrase) {
    folder.write("hosts", text);
    expect_refusal({{"MLX_RANK", "1"}, {"MLX_HOSTFILE", folder.path("hosts")}},
                   {"MLX_HOSTFILE", phrase});
  };
  refused("[[\"127.0.0.1:1\"],\n[", "line 2");
  refused("[]", "an entry for each rank");
  refused(R"([["127.0.0.1:1"], ["127.0.0.1"]])", "rank 1");
  refused(R"([{"ssh": "a", "ips": []}])", "rank 0");
  refused(R"([["127.0.0.1:1"]])", "rank is 1, but size is 1");
  expect_refusal({{"MLX_RANK", "0"}, {"MLX_HOSTFILE", folder.path("none")}}, {"No such file"});
  expect_refusal({{"MLX_RANK", "0"}, {"MLX_HOSTFILE", "/dev/zero"}}, {"larger than"});
}

}  // namespace
}  // namespace tutti::testing
