// The perf programs, run under tutti-run.
#include <fmt/core.h>

#include <catch2/catch.hpp>
#include <nlohmann/json.hpp>

#include "tests/tools/program.hpp"

using namespace tutti::testing;
using Catch::Contains;
using nlohmann::json;

namespace {

constexpr size_t types = 17;
// Bool has no mean, the eight integer types have every operator, and the rest no bitwise one.
constexpr size_t types_with_operators = 7 + 8 * 8 + 8 * 5;

struct Results {
  std::string table;
  json all, rows;
};

Results measure(int ranks, const std::string& command, int status = 0,
                const std::string& variables = "") {
  const Folder folder;
  const Outcome outcome =
      run_script(folder, fmt::format("{} tutti-run -n {} {} --json j", variables, ranks, command));
  CAPTURE(command, outcome.out, outcome.err);
  REQUIRE(outcome.status == status);
  const json all = json::parse(folder.read("j"));
  return {outcome.out, all, all.at("results")};
}

std::vector<size_t> sizes_of(const std::string& flags) {
  const Results results = measure(1, "allreduce_perf -n 1 -d uint8 " + flags);
  std::vector<size_t> sizes;
  for (const json& row : results.rows) sizes.push_back(row.at("size"));
  return sizes;
}

}  // namespace

TEST_CASE("each program checks its operation, in each way of calling it") {
  // The rows for one size, and nccl-tests' bus factor, on 3 ranks.
  const auto [name, rows, factor] = GENERATE(table<std::string, size_t, double>({
      {"allreduce", 1, 4. / 3},
      {"allgather", 1, 2. / 3},
      {"reduce_scatter", 1, 2. / 3},
      {"broadcast", 3, 1},
      {"reduce", 3, 1},
      {"gather", 3, 2. / 3},
      {"scatter", 3, 2. / 3},
      {"alltoall", 1, 2. / 3},
      {"alltoallv", 1, 2. / 3},
      {"sendrecv", 1, 1},
  }));
  for (const std::string way : {"--separate 2", "--mapped --async", "--batch 3"}) {
    CAPTURE(name, way);
    const Results results =
        measure(3, fmt::format("{}_perf -b 12 -e 300K -f 150 -n 2 -r all {}", name, way));
    CHECK(results.all.at("operation") == name);
    CHECK(results.all.at("wrong") == 0);
    REQUIRE(results.rows.size() == 3 * rows);
    const json &last = results.rows.back(), &timing = last.at("out_of_place");
    CHECK(last.at("size") == 270'000);
    CHECK(last.at("in_place").is_null() == (name == "sendrecv"));
    CHECK(timing.at("wrong") == 0);
    const double bytes = 270'000 * results.all.at("operations_per_time").get<double>();
    const double bandwidth = bytes / timing.at("time_us").get<double>() / 1000;
    CHECK(timing.at("algbw_gbps").get<double>() == Approx(bandwidth));
    CHECK(timing.at("busbw_gbps").get<double>() == Approx(bandwidth * factor));
  }
}

TEST_CASE("a barrier has one row, and as many calls as a stable time needs") {
  const Results results = measure(2, "barrier_perf -b 8 -e 1M -f 2");
  REQUIRE(results.rows.size() == 1);
  CHECK(results.rows[0].at("out_of_place").at("iterations") >= 5);
  CHECK(results.rows[0].at("out_of_place").at("time_us") > 0);
}

TEST_CASE("every type and operator is right") {
  for (const int ranks : {1, 3, 6}) {
    const Results results = measure(ranks, "allreduce_perf -b 5K -e 5K -n 1 -w 0 -d all -o all");
    CHECK(results.rows.size() == types_with_operators);
  }
  CHECK(measure(2, "alltoall_perf -b 0 -e 1K -i 1K -n 1 -d all -o all").rows.size() == 2 * types);
}

TEST_CASE("one wrong bit on one rank fails the run") {
  const Results results = measure(2, "faulty_allreduce_perf -b 9K -e 9K -n 1 -d all -o all", 1);
  REQUIRE(results.rows.size() == types_with_operators);
  for (const json& row : results.rows) {
    CHECK(row.at("out_of_place").at("wrong") == 1);
    CHECK(row.at("in_place").at("wrong") == 1);
  }
  CHECK_THAT(results.table, Contains(fmt::format("values : {} FAILED", 2 * types_with_operators)));
  CHECK(measure(2, "faulty_allreduce_perf -e 1K -n 1 -c 0").rows[0]["in_place"]["wrong"].is_null());
}

TEST_CASE("with -t, the ranks are threads") {
  CHECK(measure(1, "allgather_perf -t 3 -e 3K -n 2").all.at("ranks") == 3);
}

#ifdef TUTTI_STAND_IN
constexpr std::array programs{"allreduce", "allgather", "reduce_scatter", "broadcast",
                              "reduce",    "gather",    "scatter",        "alltoall",
                              "alltoallv", "sendrecv",  "barrier"};
const std::string stand_in = "LD_LIBRARY_PATH=" TUTTI_STAND_IN;

TEST_CASE("with -g, each program runs on CUDA memory, in processes and in one thread") {
  for (const std::string name : programs) {
    const std::string command = name + "_perf -b 12 -e 60K -f 70 -n 1 -w 0 ";
    for (const Results& results : {measure(3, command + "-g 1 --async", 0, stand_in),
                                   measure(1, command + "-g 3 --batch 2", 0, stand_in)}) {
      CHECK(results.all.at("ranks") == 3);
      CHECK(results.all.at("wrong") == 0);
      CHECK_THAT(results.table, Contains("private CUDA buffers"));
    }
  }
  CHECK(measure(1, "allreduce_perf -t 2 -g 2 -e 1K -n 2 --async", 0, stand_in).all["ranks"] == 4);
  for (const std::string ranks : {"-g 2", "-t 2 -g 1"})
    CHECK(measure(1, "faulty_allreduce_perf -e 1K -n 1 " + ranks, 1, stand_in).all["wrong"] == 4);
  CHECK_THAT(run_script(Folder(), stand_in + " CUDA_VISIBLE_DEVICES= barrier_perf -g 1").err,
             Contains("no CUDA-capable device"));
}

TEST_CASE("with -G, each program replays its calls from a graph, and checks the replays") {
  for (const std::string name : programs) {
    const std::string command = name + "_perf -b 12 -e 60K -f 70 -n 2 -G 3 -c 2 ";
    for (const Results& results : {measure(3, command + "-g 1", 0, stand_in),
                                   measure(1, command + "-g 3 -w 0 --batch 2", 0, stand_in)}) {
      CHECK(results.all.at("graph_launches") == 3);
      CHECK(results.all.at("wrong") == 0);
      CHECK(results.rows.back().at("out_of_place").at("iterations") == 6);
      CHECK_THAT(results.table, Contains("3 launches of a graph"));
    }
  }
  CHECK(measure(1, "allreduce_perf -t 2 -g 2 -e 1K -G 2", 0, stand_in).all.at("wrong") == 0);
  CHECK(measure(1, "faulty_allreduce_perf -g 2 -e 1K -n 1 -G 2", 1, stand_in).all["wrong"] == 4);
}

// At the default size of 32 MiB, the stand-in takes minutes.
TEST_CASE("nine processes replay a ring from a graph") {
  const Results results =
      measure(9, "allreduce_perf -g 1 -G 2 -e 64K", 0, stand_in + " TUTTI_ALGORITHM=ring");
  CHECK(results.all.at("ranks") == 9);
  CHECK(results.rows.back().at("in_place").at("wrong") == 0);
}

TEST_CASE("the GPU yardstick's loop times and checks tutti and a copy") {
  const std::string command = GENERATE("gpu_with_tutti 2 plain 8", "gpu_with_tutti 2 graph 8",
                                       "gpu_with_copy 8 graph 4096 8");
  const Outcome outcome = run_script(Folder(), stand_in + " " + command);
  CAPTURE(command, outcome.err);
  REQUIRE(outcome.status == 0);
  CHECK_THAT(lines_of(outcome.out).back(), Catch::Matches("cell 8( [0-9.]+){11}"));
}
#endif

TEST_CASE("the table has the columns and the footer of nccl-tests") {
  const std::vector<std::string> lines =
      lines_of(measure(2, "reduce_scatter_perf -e 1k -n 1 -d HALF -o max").table);
  REQUIRE(lines.size() == 9);
  CHECK_THAT(lines[3],
             Catch::Matches("# +size +count +type +redop +root( +time +algbw +busbw +#wrong){2}"));
  CHECK_THAT(lines[5], Catch::Matches(" +1024 +256 +float16 +max +-1(( +[0-9.]+){3} +0){2}"));
  CHECK(lines[7] == "# Out of bounds values : 0 OK");
  CHECK_THAT(lines[8], Catch::StartsWith("# Avg bus bandwidth    : "));
}

TEST_CASE("sizes go by a step or by a factor") {
  CHECK(sizes_of("-b 0 -e 5 -f 2") == std::vector<size_t>{0, 1, 2, 4});
  CHECK(sizes_of("-b 1k -e 2KiB -i 0.5K") == std::vector<size_t>{1024, 1536, 2048});
  CHECK(sizes_of("--minbytes 1M --maxbytes 2M") == std::vector<size_t>{1 << 20, 2 << 20});
}

TEST_CASE("a bad flag is named") {
  const auto [flags, text] = GENERATE(table<std::string, std::string>({
      {"-b 8X", "'8X' is not a size"},
      {"-e 1e30", "is not a size"},
      {"-b 2K -e 1K", "exceeds -e"},
      {"-b 1 -e 2 -i 0", "-i"},
      {"-n 0", "--iters"},
      {"-d real", "bfloat16"},
      {"-o bxor", "no meaning for float32"},
      {"-e 8 -r 2", "the last rank is 1"},
      {"-g 2", "with a launcher, give -g 1"},
      {"-t 2", "one process"},
      {"-G 2", "-G needs -g"},
      {"-g 1 -G 2 --async", "excludes --async"},

      {"--batch 2 --separate 2", "excludes"},
      {"-e 8 --json /no/such", "cannot write /no/such"},
  }));
  const Outcome outcome = run_script(Folder(), "tutti-run -n 2 reduce_perf " + flags);
  CAPTURE(flags);
  CHECK(outcome.status != 0);
  CHECK_THAT(outcome.err, Contains(text));
}
