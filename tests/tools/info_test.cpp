// tutti-info, as a user runs it.
#include <sched.h>

#include <catch2/catch.hpp>
#include <sstream>

#include "tests/support/hosts.hpp"
#include "tests/support/job.hpp"
#include "tests/tools/program.hpp"

namespace tutti::testing {
namespace {

using Catch::Contains;
using Lines = std::vector<std::string>;

// The lines of the output, with one space between words.
Lines info(const std::string& command, const std::function<void()>& prepare = {}) {
  const Folder folder;
  const Outcome outcome = Script(folder, command, prepare).finish();
  INFO(command << "\n" << outcome.err);
  REQUIRE(outcome.status == 0);
  Lines lines;
  for (const std::string& line : lines_of(outcome.out)) {
    std::istringstream words(line);
    std::string& joined = lines.emplace_back();
    for (std::string word; words >> word;) joined += (joined.empty() ? "" : " ") + word;
  }
  return lines;
}

std::string line_with(const Lines& lines, const std::string& phrase) {
  const auto found =
      std::ranges::find_if(lines, [&](auto& line) { return contains(line, phrase); });
  return found == lines.end() ? "" : *found;
}

TEST_CASE("the topology names the devices that are nearest to each cache") {
  Lines lines =
      info("HWLOC_XMLFILE='" TUTTI_SOURCE "/tests/tools/two_sockets.xml' tutti-info topology");
  CHECK_THAT(lines.back(), Contains("(this process)"));
  lines.pop_back();
  CHECK(lines == Lines{"CPUs NUMA node cache network RDMA GPU", "0 0 0 eth0 mlx5_0 0000:03:00.0",
                       "2 0 1 eth0 mlx5_0 0000:03:00.0",
                       "1 1 2 ib0 mlx5_0 0000:82:00.0,0000:83:00.0",
                       "3 1 3 ib0 mlx5_0 0000:82:00.0,0000:83:00.0"});
}

TEST_CASE("the overview shows the transports and the settings in force, but no secret") {
  const Lines lines = info("TUTTI_TRANSPORTS=tcp TUTTI_TIMEOUT=7 TUTTI_SECRET=sesame tutti-info");
  for (const char* line :
       {"tcp usable", "shm usable, but not in the setting transports", "timeout 7 TUTTI_TIMEOUT",
        "silence 20 default", "secret (hidden) TUTTI_SECRET", "rank -"}) {
    CHECK_THAT(lines, Catch::VectorContains(std::string(line)));
  }
  CHECK(line_with(lines, "sesame").empty());
  CHECK_THAT(line_with(info("TUTTI_TRANSPORTS=$PWD/absent.so tutti-info transports"), "absent"),
             Contains("unusable") && Contains("does not exist"));
}

TEST_CASE("docs/reference/settings.md lists the settings as the library defines them") {
  INFO(
      "To renew it: sed -i '/^|/d' docs/reference/settings.md; tutti-info settings --markdown "
      ">>docs/reference/settings.md");
  const Lines written = info("grep '^|' '" TUTTI_SOURCE "/docs/reference/settings.md'");
  CHECK(written == info("tutti-info settings --markdown"));
}

TEST_CASE("a plan follows the given layout of hosts") {
  const std::string ring = "tutti-info plan AllGather --algorithm ring -n 2x2 --rank 1";
  CHECK_THAT(info(ring).at(0), Contains("4 ranks on 2 hosts"));
  CHECK_THAT(line_with(info(ring), "chosen"), Contains("ring"));
  // Rank 1 is the last of its host, or the first of the other.
  CHECK_THAT(line_with(info(ring), "input ->"), Catch::EndsWith("rank 2"));
  CHECK_THAT(line_with(info(ring + " --interleaved"), "input ->"), Catch::EndsWith("rank 3"));
  CHECK_THAT(info("tutti-info plan allreduce -b 8 -n '16384x8'").at(0), Contains("131072 ranks"));
}

TEST_CASE("the chosen plan is the cheapest, and a slow network sets its time") {
  const Lines lines = info("tutti-info plan allreduce -b 256M -n 4x2 --cost network.bandwidth=1e8");
  CHECK_THAT(lines.at(3), Contains("chosen"));
  // Each host must send 2 (H - 1) / H of the buffer.
  const double seconds = 1.5 * (256 << 20) / 1e8;
  CHECK(std::stod(lines.at(3).substr(lines.at(3).find(' '))) == Approx(seconds * 1e6).epsilon(0.1));
}

TEST_CASE("a plan follows the width of the type's partial sums") {
  const std::string call = "tutti-info plan allreduce -b 256K -n 64x1";
  CHECK_THAT(line_with(info(call), "chosen"), Contains("butterfly"));
  CHECK_THAT(line_with(info(call + " -d float8_e4m3"), "chosen"), Contains("two_shot"));
  CHECK(info(call + " -d float8_e4m3 --narrow_partials 1") == info(call));
  CHECK_THAT(info(call + " -d int32 -o avg --algorithm ring").back(),
             Contains("2 times the bytes"));
}

TEST_CASE("a plan for CUDA memory follows the GPU executor's rules") {
  const std::string call = "tutti-info plan allreduce -b 64M -d bfloat16 --cuda";
  const Lines one_host = info(call);
  CHECK_THAT(one_host.at(0), Contains("in CUDA memory, 8 ranks"));
  // One host keeps the reproducible order and wide sums, and has the costs of its GPUs' links.
  CHECK(info(call + " --reproducible 1") == one_host);
  CHECK(info(call + " --narrow_partials 1") == one_host);
  CHECK(info(call + " --cost host.bandwidth=1e6") == one_host);
  CHECK_THAT(line_with(info(call + " --algorithm ring"), "chosen"), Contains("ring"));

  const std::string hosts = call + " -n 4x8";
  CHECK(info(hosts + " --reproducible 1") != info(hosts));
  CHECK(info(hosts + " --cost network.bandwidth=1e8") != info(hosts));
  CHECK(info(hosts + " --interleaved --rank 5") != info(hosts + " --rank 5"));
  // Small slots cannot hold a message of many blocks.
  const std::string many = "tutti-info plan allgather -b 1M -n 64x8 --cuda";
  CHECK_THAT(line_with(info(many), "chosen"), Contains("lanes"));
  CHECK_THAT(line_with(info("TUTTI_CUDA_BUFFER=1024 " + many), "chosen"), Contains("ring"));
}

TEST_CASE("a bad request is refused, and its fault named") {
  for (const auto& [command, phrase] :
       Settings{{"tutti-info plan allsum", "allreduce"},
                {"tutti-info plan reduce -n 4,", "--ranks"},
                {"tutti-info plan reduce -n 0x4", "--ranks"},
                {"tutti-info plan reduce -n 2000000000x2000000000", "limit"},
                {"tutti-info plan reduce -n 2000x8 --cuda", "limit of 8192"},
                {"tutti-info plan reduce -n 4 --root 4", "less than 4"},
                {"tutti-info plan reduce -d float16 -o bxor", "no meaning"},
                {"tutti-info plan reduce -b -1", "--bytes"},
                {"tutti-info plan reduce --algorithm spiral", "ring"},
                {"tutti-info plan reduce --cost wire=1", "network.latency"},
                {"tutti-info plan reduce --cost copy=nan", "positive"},
                {"tutti-info cluster --seconds 0", "--seconds"},
                {"tutti-info cluster --timeout nan", "--timeout"},
                {"TUTTI_RANK=first tutti-info cluster", "TUTTI_RANK"},
                {"TUTTI_TIMEOUT=soon tutti-info", "TUTTI_TIMEOUT"},
                {"tutti-info jobs", "jobs"}}) {
    const Outcome outcome = run_script(Folder(), command);
    CAPTURE(command);
    CHECK(outcome.status == 2);
    CHECK_THAT(outcome.err, Contains(phrase));
  }
  const Outcome outcome = run_script(Folder(), "tutti-info job $$");
  CHECK(outcome.status == 1);
  CHECK_THAT(outcome.err, Contains("is no rank"));
}

// Two barriers, of which rank 2 makes the second only when it is told to.
void wait_for_rank_2(Rank& me) {
  RANK_OK(tutti_barrier(me.comm, nullptr, nullptr));
  me.signal("first");
  if (me.rank == 2) me.await("go");
  RANK_OK(tutti_barrier(me.comm, nullptr, nullptr));
}

TEST_CASE("a job on two hosts shows its late rank, and then its stopped one") {
  if (!Hosts::available()) return;
  const Hosts hosts(2);
  Job job(
      {.size = 4,
       .settings = {{"address", Hosts::ipv4(0) + ":5000"}, {"name", "train"}, {"silence", "inf"}},
       .before_init = [&](Rank& me) { hosts.enter(me.rank / 2); }},
      wait_for_rank_2);
  job.await("first", 4);
  Lines lines;
  const auto look = [&](const std::string& arguments) {
    lines = info("tutti-info job " + arguments, [&] { hosts.enter(0); });
    return std::ranges::count_if(lines, [](auto& line) { return contains(line, " s for rank"); });
  };
  await("three waiting ranks", [&] { return look("") == 3 && contains(lines.at(4), "<-"); });
  REQUIRE(lines.size() == 6);
  CHECK(lines[0] == "communicator \"train\", size 4");
  for (int rank = 0; rank < 4; ++rank) {
    const std::string& line = lines[2 + rank];
    CHECK_THAT(line,
               Catch::StartsWith(fmt::format("{} host{} {} ", rank, rank / 2, job.pid(rank))));
    CHECK_THAT(line, Contains(rank == 2 ? "after call 1, barrier() <- has not reached call 2"
                                        : "in call 2, barrier()"));
    CHECK(contains(line, "<-") == (rank == 2));
  }

  job.stop(3);
  look(fmt::format("--timeout 1 {}", job.pid(1)));
  CHECK_THAT(lines.at(5), Contains("<- silent"));
  job.resume(3);
  job.signal("go");
  job.finish();
}

TEST_CASE("a failed job shows its cause, the rank that differed and the one that has gone") {
  // Rank 1 comes last, or another rank might hear of the failure before it has made the call.
  Job job({.size = 4}, [](Rank& me) {
    std::array<int, 2> values{};
    me.signal("up");
    if (me.rank == 1) me.await("go");
    RANK_FAILS(tutti_allreduce(me.comm, values.data(), values.data(), me.rank == 1 ? 2 : 1,
                               TUTTI_INT32, TUTTI_SUM, nullptr, nullptr),
               TUTTI_MISMATCH);
    me.signal("failed");
    if (me.rank != 3) me.await("seen");
  });
  job.await("up", 4);
  const std::string command = fmt::format("tutti-info job {}", job.pid(0));
  await("three ranks in the call", [&] {
    return std::ranges::count_if(info(command),
                                 [](auto& line) { return contains(line, "in call 1"); }) == 3;
  });
  job.signal("go");
  job.await("failed", 4);
  REQUIRE(job.wait(3) == 0);
  const Lines lines = info(command);
  CHECK_THAT(lines.at(2), !Contains("<-"));
  CHECK_THAT(lines.at(3), Contains("allreduce(2 x int32, sum) <- its calls differ"));
  CHECK_THAT(lines.at(4), !Contains("<-"));
  CHECK_THAT(lines.at(5), Contains("<- gone"));
  CHECK_THAT(lines.at(6), Catch::StartsWith("failed: call 1 differs"));
  job.signal("seen");
  job.finish();
}

TEST_CASE("bound ranks tell each other their NUMA node and cache") {
  cpu_set_t allowed;
  REQUIRE(sched_getaffinity(0, sizeof allowed, &allowed) == 0);
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed)) cpus.push_back(cpu);
  }
  if (cpus.size() < 2) return fmt::print("Skipped, because it needs two CPUs\n");
  const auto bind = [&](Rank& me) {
    // Each CPU has its own cache, and two CPUs make a NUMA node.
    setenv("HWLOC_SYNTHETIC", "package:512 [numa] l3:2 pu:1", 1);
    CPU_ZERO(&allowed);
    CPU_SET(cpus[me.rank], &allowed);
    RANK_CHECK(sched_setaffinity(0, sizeof allowed, &allowed) == 0);
  };
  Job job({.size = 2, .before_init = bind}, [](Rank& me) {
    me.signal("up");
    me.await("seen");
  });
  job.await("up", 2);
  const Lines lines = info(fmt::format("tutti-info job {}", job.pid(0)));
  for (int rank = 0; rank < 2; ++rank) {
    CHECK_THAT(lines.at(2 + rank),
               Catch::EndsWith(fmt::format(" {}/{} after init", cpus[rank] / 2, cpus[rank])));
  }
  job.signal("seen");
  job.finish();
}

}  // namespace
}  // namespace tutti::testing
