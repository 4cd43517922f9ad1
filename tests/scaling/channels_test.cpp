// Large calls on several channels and threads. The setting `threads` gives more threads than the
// machine has cores, so helpers also rest, and callers drive all the channels alone.
#include <sched.h>

#include <catch2/catch.hpp>
#include <deque>
#include <filesystem>
#include <fstream>

#include "tests/scaling/sums.hpp"
#include "tests/support/dice.hpp"

namespace tutti::testing {
namespace {

const Settings three_threads{{"threads", "3"}};
// Floats that fill three channels.
constexpr size_t spread_count = 1'600'000;

struct HelperThreads {
  int count = 0;
  int64_t nanoseconds = 0;  // On a CPU.
};

HelperThreads find_helpers() {
  HelperThreads found;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    int64_t nanoseconds = 0;
    std::ifstream(task.path() / "comm") >> name;
    std::ifstream(task.path() / "schedstat") >> nanoseconds;
    if (name != "tutti-helper") continue;
    ++found.count;
    found.nanoseconds += nanoseconds;
  }
  return found;
}

// A rank's first call on a channel may end before all its links are made, and use no helper.
void call_until_helpers_start(const Rank& me, int helpers) {
  for (int32_t all_have = 0; all_have == 0;) {
    check(me, {.count = spread_count});
    all_have = int32_t{find_helpers().count == helpers};
    RANK_OK(tutti_allreduce(me.comm, &all_have, &all_have, 1, TUTTI_INT32, TUTTI_MIN, {}, {}));
  }
}

TEST_CASE("every collective is right on several channels") {
  const int size = GENERATE(1, 2, 3);
  for (const JobOptions& job : on_each_transport(size, three_threads)) {
    run(job, [](Rank& me) {
      Dice own(me.rank + 1);
      for (const Operation operation : all_operations) {
        const size_t count =
            operation <= Operation::broadcast ? spread_count : spread_count / me.size;
        check(me, {.operation = operation, .count = count + 3, .root = me.size - 1},
              random_placement(own));
      }
      check(me, {.count = 2 * spread_count, .dtype = TUTTI_BFLOAT16, .factors = true});
    });
  }
}

TEST_CASE("the bits of a sum do not depend on the number of threads", "[slow]") {
  const std::string algorithm = GENERATE("auto", "ring", "double_tree", "butterfly");
  const auto digests = [&](const char* threads) {
    return digests_of({.size = 5, .settings = {{"algorithm", algorithm}, {"threads", threads}}},
                      {1'100'003, 3'700'000});
  };
  const std::string alone = digests("1");
  CHECK(digests("2") == alone);
  CHECK(digests("7") == alone);
}

TEST_CASE("helpers work only while a caller waits, and end with the communicator") {
  for (const JobOptions& job : as_processes(2, three_threads)) {
    run(job, [](Rank& me) {
      check(me, {.count = 100'000});
      const Trial in_background(me.comm, {.count = spread_count});
      tutti_work* work = nullptr;
      RANK_OK(in_background.post(&work));
      for (int done = 0; done == 0; sleep_for(1ms)) RANK_OK(tutti_work_test(work, &done));
      RANK_OK(tutti_work_release(work));
      in_background.verify();
      RANK_CHECK(find_helpers().count == 0);

      call_until_helpers_start(me, 2);
      sleep_for(200ms);
      const int64_t before = find_helpers().nanoseconds;
      sleep_for(200ms);
      RANK_CHECK(find_helpers().nanoseconds - before < 1'000'000);
      RANK_OK(me.destroy());
      while (find_helpers().count > 0) sleep_for(1ms);
    });
  }
}

TEST_CASE("ranks that share their only CPU start no helper") {
  const auto bind = [](Rank&) {
    cpu_set_t cpus;
    sched_getaffinity(0, sizeof cpus, &cpus);
    for (int cpu = 0; CPU_COUNT(&cpus) > 1; ++cpu) CPU_CLR(cpu, &cpus);
    RANK_CHECK(sched_setaffinity(0, sizeof cpus, &cpus) == 0);
  };
  run({.size = 2, .before_init = bind}, [](Rank& me) {
    for (int call = 0; call < 3; ++call) check(me, {.count = spread_count});
    RANK_CHECK(find_helpers().count == 0);
  });
}

TEST_CASE("a rank with helpers uses under 2% of a core while its peer is 5 s late", "[slow]") {
  std::deque<Job> jobs;
  for (const JobOptions& job : as_processes(2, {{"threads", "8"}})) {
    jobs.emplace_back(job, [](Rank& me) {
      std::vector<float> data(4 << 20);
      const auto reduce = [&] {
        RANK_OK(tutti_allreduce(me.comm, data.data(), data.data(), data.size(), TUTTI_FLOAT32,
                                TUTTI_SUM, {}, {}));
      };
      for (int call = 0; call < 3; ++call) reduce();
      const std::clock_t before = std::clock();
      if (me.rank == 1) sleep_for(5s);
      reduce();
      const double seconds = static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC;
      RANK_CHECK(seconds < 0.02 * 5, "{:.4f} s", seconds);
    });
  }
  for (Job& job : jobs) job.finish();
}

TEST_CASE("ranks whose sizes give different numbers of channels find the mismatch") {
  const size_t other = GENERATE(size_t{8}, 2 * spread_count / 3, spread_count + 1);
  for (const JobOptions& job : on_each_transport(2, patient + three_threads)) {
    run(job, [&](Rank& me) {
      check(me, {.count = spread_count});
      RANK_FAILS(attempt(me, {.count = me.rank == 0 ? spread_count : other}), TUTTI_MISMATCH,
                 "call 2 differs");
    });
  }
}

TEST_CASE("a rank that is killed while channels run is named, or left out") {
  const bool survives = GENERATE(false, true);
  const Memory memory = GENERATE(Memory::heap, Memory::mapped);
  const Settings settings = three_threads + Settings{{"survive", survives ? "1" : "0"}};
  for (const JobOptions& options : as_processes(3, patient + settings)) {
    Job job(options, [&](Rank& me) {
      const Placement placement{false, memory, memory};
      for (uint64_t round = 0;; ++round) {
        const Call call{.count = spread_count, .seed = round};
        if (round == 1) me.signal("under way");
        if (survives) {
          if (take_part(me, call, placement) == all_but(3, {1})) return;
        } else if (const tutti_status status = attempt(me, call, placement); status != TUTTI_OK) {
          return RANK_BLAMES(status, 1);
        }
      }
    });
    job.await("under way", options.size);
    job.kill(1);
    job.finish();
  }
}

}  // namespace
}  // namespace tutti::testing
