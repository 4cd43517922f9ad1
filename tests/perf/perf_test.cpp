// The perf programs, run under tutti-run.
#include <dlfcn.h>
#include <fmt/core.h>

#include <catch2/catch.hpp>
#include <nlohmann/json.hpp>
#include <regex>

#include "tests/tools/program.hpp"

using namespace tutti::testing;
using Catch::Contains;
using nlohmann::json;

namespace {

constexpr size_t types = 17;
// Bool has no mean, the eight integer types have every operator, and the rest no bitwise one.
constexpr size_t types_with_operators = 7 + 8 * 8 + 8 * 5;

struct Results {
  std::string table, notices;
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
  return {outcome.out, outcome.err, all, all.at("results")};
}

std::vector<size_t> sizes_of(const std::string& flags) {
  const Results results = measure(1, "allreduce_perf -n 1 -d uint8 " + flags);
  std::vector<size_t> sizes;
  for (const json& row : results.rows) sizes.push_back(row.at("size"));
  return sizes;
}

// The first group of each match.
std::vector<std::string> find_all(const std::string& text, const std::string& pattern) {
  const std::regex expression(pattern);
  return {std::sregex_token_iterator(text.begin(), text.end(), expression, 1), {}};
}

using Words = std::vector<std::string>;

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
  const Results results = measure(2, "allgather_perf -t 3 -e 3K -n 2");
  CHECK(results.all.at("ranks") == 6);
  const Words pids = find_all(results.table, "Pid +(\\d+)");
  CHECK(pids == Words{pids.at(0), pids[0], pids[0], pids.at(3), pids[3], pids[3]});
  CHECK(pids[0] != pids[3]);
}

TEST_CASE("a hypercube gathers in rounds, and counts only the bytes that a rank receives") {
  for (const int ranks : {1, 2, 8}) {
    const Results results = measure(ranks, "hypercube_perf -e 8K -n 2 --async");
    const json& timing = results.rows.at(0).at("in_place");
    CHECK(results.all.at("wrong") == 0);
    CHECK(timing.at("algbw_gbps").get<double>() * timing.at("time_us").get<double>() ==
          Approx(8.192 * (ranks - 1) / ranks));
    CHECK(timing.at("busbw_gbps") == timing.at("algbw_gbps"));
  }
  CHECK_THAT(run_script(Folder(), "hypercube_perf -e 1K -t 3").err, Contains("ranks, not 3"));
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

TEST_CASE("with -g, launched processes have several GPUs each, and the table names them") {
  const Results results = measure(2, "hypercube_perf -g 2 -e 1K -n 1 -z 1 -u 1", 0, stand_in);
  CHECK(results.all.at("wrong") == 0);
  CHECK(find_all(results.table, R"(device +(\d) \[.+\] stand-in \1)") == Words{"0", "1", "2", "3"});
  const std::string third = stand_in + " NCCL_TESTS_DEVICE=2";
  CHECK(find_all(measure(1, "barrier_perf -g 2 -n 1", 0, third).table, "device +(\\d)") ==
        Words{"2", "3"});
  CHECK_THAT(run_script(Folder(), stand_in + " NCCL_TESTS_DEVICE=99 barrier_perf -g 1").err,
             Contains("GPU 99"));
}

TEST_CASE("the flag -g 1 runs on host memory only if no rank has the driver, and says so") {
  if (dlopen("libcuda.so.1", RTLD_LAZY) != nullptr) return;
  const Results results = measure(2, "all_reduce_perf -g 1 -t 1 -e 8 -n 1");
  CHECK_THAT(results.table, Contains("nGpus 0") && Contains("host buffers"));
  CHECK(find_all(results.notices, "(-g 1 cannot apply)").size() == 1);
  const Outcome mixed =
      run_script(Folder(), "tutti-run -n 2 sh -c '[ $TUTTI_RANK = 0 ] && export " + stand_in +
                               "; exec all_reduce_perf -g 1 -e 8'");
  CHECK(mixed.status == 1);
  CHECK_THAT(mixed.err, Contains("needs the NVIDIA driver"));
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

TEST_CASE("the output has the lines of nccl-tests, in their order") {
  const std::vector<std::string> lines =
      lines_of(measure(2, "reduce_scatter_perf_mpi -e 1k -f 2 -n 3 -d HALF -o max").table);
  const std::string options =
      "# nThread 1 nGpus 0 minBytes 1024 maxBytes 1024 step: 2\\(factor\\) warmup iters: 2 "
      "iters: 3 agg iters: 1 validation: 1 graph: 0 unalign: 0";
  const Words patterns{"# tutti .*",
                       "# Collective test starting: reduce_scatter_perf_mpi",
                       options,
                       "#",
                       "# Using devices",
                       R"(#  Rank  0 Group  0 Pid +\d+ on +\S+ device  0 \[host\] CPU)",
                       R"(#  Rank  1 Group  0 Pid +\d+ on +\S+ device  1 \[host\] CPU)",
                       "#",
                       "# +out-of-place +in-place *",
                       "# +size +count +type +redop +root( +time +algbw +busbw +#wrong){2}",
                       R"(# +\(B\) +\(elements\)( +\(us\) +\(GB/s\) +\(GB/s\)){2} *)",
                       " +1024 +256 +half +max +-1(( +[0-9.]+){3} +0){2}",
                       "# Out of bounds values : 0 OK",
                       "# Avg bus bandwidth    : [0-9.]+ ",
                       "# Peak memory .*",
                       "#",
                       "# Collective test concluded: reduce_scatter_perf_mpi",
                       "#"};
  REQUIRE(lines.size() >= patterns.size());
  for (size_t i = 0; i < patterns.size(); ++i) CHECK_THAT(lines[i], Catch::Matches(patterns[i]));
}

TEST_CASE("each name of nccl-tests runs its operation, and has a number in each column") {
  for (const std::string name :
       {"all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce", "alltoall",
        "alltoallv", "sendrecv", "gather", "scatter", "hypercube"}) {
    for (const std::string suffix : {"_perf", "_perf_mpi"}) {
      const Results results = measure(1, name + suffix + " -e 64 -n 1");
      CHECK(results.all.at("operation") == std::regex_replace(name, std::regex("^all_"), "all"));
      CHECK(find_all(results.table,
                     R"(\n +(\d+) +16 +float +\w+ +-?\d(( +[\d.]+){3} +(0|N/A)){2}\n)") ==
            Words{"64"});
    }
  }
}

TEST_CASE("each flag of nccl-tests is taken in silence at its default") {
  const std::string flags = GENERATE(
      "-t 1 -i 1M -f 1 -m 1 -w 1 -N 1 -p 0 -c 1 -o sum -d float -r 0 -z 0 -y 0 -T 0 -G 0 -C 0 -S 0 "
      "-a 1 -R 0 -x 0 -D 0 -V 16 -M 0 -u 0 -I 0 -K 0",
      "--nthreads 1 --stepbytes 1M --stepfactor 1 --agg_iters 1 --warmup_iters 1 --run_cycles 1 "
      "--parallel_init 0 --check 1 --op sum --datatype float --root 0 --blocking 0 --stream_null 0 "
      "--timeout 0 --cudagraph 0 --report_cputime 0 --report_timestamps 0 --average 1 "
      "--local_register 0 --cta_policy 0 --device_implementation 0 --device_cta_count 16 "
      "--memory 0 --unalign 0 --per_iter_timing 0 --per_iter_skip 0",
      "-w1 --warmup=0x1 --iter 1 -f 0 -p 1");
  const Results results = measure(2, "all_gather_perf -e 64 -n 1 " + flags);
  CHECK_THAT(results.table, Contains("warmup iters: 1 iters: 1 agg iters: 1"));
  CHECK(results.notices.empty());
}

TEST_CASE("the flags of nccl-tests change the run") {
  const auto [flags, pattern] = GENERATE(table<std::string, std::string>({
      {"-N 3", "(\n +64 .*){3}\n#"},
      {"-r -1", "sum +0 .*\n.* sum +1 "},
      {"-R 1", "mapped host buffers"},
      {"-u 3 -d double -m 2", "unalign: 3"},
      {"-z 1 -a 0", "Blocking Enabled: a wait and a barrier"},
      {"-z 2 -a 2", "Blocking Enabled: a wait after"},
      {"-z 3 -a 3 -m 2", "untimed barrier"},
      {"-C 1", "cputime +algbw"},
      {"-S 1", R"(timestamp\n.*\n.* 0  \d{4}-\d\d-\d\d \d\d:\d\d:\d\d\n)"},
  }));
  CAPTURE(flags);
  const Results results = measure(2, "reduce_perf -e 64 -n 2 " + flags);
  CHECK(std::regex_search(results.table, std::regex(pattern)));
  CHECK(results.rows.back().at("in_place").at("wrong") == 0);
}

TEST_CASE("the flag -m gives the time of one operation in a batch") {
  const Results results = measure(2, "all_reduce_perf -e 1000 -n 2 -m 5");
  const json& timing = results.rows.at(0).at("out_of_place");
  CHECK(results.all.at("batch") == true);
  CHECK(timing.at("algbw_gbps").get<double>() * timing.at("time_us").get<double>() == Approx(1));
}

TEST_CASE("the flag -T ends the wait for a rank that does not make the call") {
  // Only rank 1 makes a warm-up call.
  const Outcome outcome =
      run_script(Folder(), "tutti-run -n 2 sh -c 'exec all_reduce_perf -e 8 -T 1 -w $TUTTI_RANK'");
  CHECK(outcome.status == 1);
  CHECK_THAT(outcome.err, Contains("timed out"));
}

TEST_CASE("a flag that has no effect gets one notice") {
  const Results results = measure(2, "alltoall_perf -e 64 -n 1 -o max -r 1 -R 2 -M 1 -V 8 -K 1");
  Words flags = find_all(results.notices, R"(# alltoall_perf: -(\w))");
  std::ranges::sort(flags);
  CHECK(flags == Words{"K", "M", "R", "V", "o", "r"});
}

TEST_CASE("sizes that the memory cannot hold are left out") {
  const Results results = measure(2, "all_reduce_perf -b 1M -e 1024G -f 1048576 -n 1");
  CHECK(results.rows.size() == 1);
  CHECK_THAT(results.notices, Contains("-e is lowered to 1048576 bytes"));
}

TEST_CASE("the variables of nccl-tests split the job into groups") {
  const auto [variable, groups, size] = GENERATE(table<std::string, Words, int>({
      {"NCCL_TESTS_SPLIT='AND 0x1'", {"0", "1", "0"}, 2},
      {"NCCL_TESTS_SPLIT='|0b1'", {"1", "1", "3"}, 2},
      {"NCCL_TESTS_SPLIT='mod 3'", {"0", "1", "2"}, 1},
      {"NCCL_TESTS_SPLIT='/ 8'", {"0", "0", "0"}, 3},
      {"NCCL_TESTS_SPLIT='MOD 3' NCCL_TESTS_SPLIT_MASK=a", {"0", "0", "2"}, 2},
  }));
  const Results results = measure(3, "gather_perf -e 24 -n 1 -r all", 0, variable);
  CHECK(find_all(results.table, R"(Group +(\d))") == groups);
  CHECK(results.rows.at(0).at("count") == 6 / size);
  CHECK(results.all.at("wrong") == 0);
}

TEST_CASE("NCCL_TESTS_MIN_BW decides the status") {
  const std::string command = "all_reduce_perf -e 64 -n 1", line = R"(bandwidth +: [\d.]+ (\w+))";
  CHECK(find_all(measure(2, command, 0, "NCCL_TESTS_MIN_BW=0").table, line) == Words{"OK"});
  CHECK(find_all(measure(2, command, 1, "NCCL_TESTS_MIN_BW=1e9").table, line) == Words{"FAILED"});
}

TEST_CASE("the flag -J writes the JSON of nccl-tests, with no secret, and keeps an earlier file") {
  const Folder folder;
  folder.write("a.json", "earlier");
  const Outcome outcome = run_script(folder, "tutti-run -n 2 sendrecv_perf -e 1000 -n 3 -J a.json");
  CHECK_THAT(outcome.out, Catch::StartsWith("# Writing JSON output to a.json.0\n"));
  CHECK(folder.read("a.json") == "earlier");
  const json all = json::parse(folder.read("a.json.0")), &row = all.at("results").at(0);
  CHECK(all.at("env").empty());
  CHECK(all.at("config").at("devices").at(1).at("rank") == 1);
  CHECK(all.at("out_of_bounds").at("okay") == "true");
  CHECK(all.at("average_bus_bandwidth").at("okay") == "unchecked");
  CHECK(row.at("type") == "float");
  CHECK(row.at("actual_iterations") == 3);
  CHECK(row.at("in_place").at("nwrong").is_null());
  const json& timing = row.at("out_of_place");
  CHECK(timing.at("bus_bw").get<double>() * timing.at("time").get<double>() == Approx(1));
}

TEST_CASE("sizes go by a step or by a factor") {
  CHECK(sizes_of("-b 0 -e 5 -f 2") == std::vector<size_t>{0, 1, 2, 4});
  CHECK(sizes_of("-b 1k -e 2KiB -i 0.5K") == std::vector<size_t>{1024, 1536, 2048});
  CHECK(sizes_of("-b 0x10 -e '1 kB' -f 8") == std::vector<size_t>{16, 128, 1024});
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
      {"-G 2", "-G needs -g"},
      {"-g 1 -G 2 --async", "excludes --async"},
      {"-g 1 -G 2 -z 1", "excludes -z"},
      {"-b K", "'K' is not a size"},
      {"-b 1000G", "free memory"},
      {"-a 4", "--average"},
      {"-m 2 --batch 2", "-m excludes"},
      {"-o mulsum", "mulsum cannot apply"},
      {"-y 1", "--stream_null 1 cannot apply"},
      {"-x 2", "--cta_policy 2 cannot apply"},
      {"-D 1", "--device_implementation 1 cannot apply"},
      {"-I 1", "--per_iter_timing 1 cannot apply"},
      {"--report 1", "--report"},
      {"--batch 2 --separate 2", "excludes"},
      {"-e 8 --json /no/such", "cannot write /no/such"},
  }));
  const Outcome outcome = run_script(Folder(), "tutti-run -n 2 reduce_perf " + flags);
  CAPTURE(flags);
  CHECK(outcome.status != 0);
  CHECK_THAT(outcome.err, Contains(text));
}

TEST_CASE("a bad variable is named") {
  const std::string variable =
      GENERATE("SPLIT='MOD 0'", "SPLIT='XOR 1'", "SPLIT=AND", "SPLIT_MASK=0xg", "DEVICE=first",
               "MIN_BW=fast", "ALLTOALLV_MATRIX_FILE=m", "ALLTOALLV_SPREAD=0.5");
  const Outcome outcome = run_script(Folder(), "NCCL_TESTS_" + variable + " alltoallv_perf -e 8");
  CHECK(outcome.status == 2);
  CHECK_THAT(outcome.err, Contains("NCCL_TESTS_" + variable.substr(0, variable.find('='))));
}
