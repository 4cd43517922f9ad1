// What waiting costs. The limits are on processor time, which a slow machine hardly changes.
#include <catch2/catch.hpp>
#include <filesystem>
#include <fstream>

#include "tests/failures/faults.hpp"

namespace tutti::testing {
namespace {

// The share of a core that all the process's threads use during `action`.
double load_of(const std::function<void()>& action) {
  const std::clock_t before = std::clock();
  const Timer timer;
  action();
  return static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC / timer.seconds();
}

constexpr double slack = sanitized ? 5 : 1;

void reduce_one(const Rank& me, tutti_work** work = nullptr) {
  static int32_t value;
  value = 1;
  RANK_OK(tutti_allreduce(me.comm, &value, &value, 1, TUTTI_INT32, TUTTI_SUM, nullptr, work));
  if (work != nullptr) RANK_OK(finish(*work));
  RANK_CHECK(value == me.size);
}

TEST_CASE("ranks that wait for a latecomer use under 2% of a core") {
  for (const JobOptions& job : as_processes(4, {})) {
    run(job, [](Rank& me) {
      reduce_one(me);
      const double load = load_of([&] {
        tutti_work* work = nullptr;
        if (me.rank == 3) sleep_for(2s);
        reduce_one(me, me.rank == 1 ? &work : nullptr);
      });
      RANK_CHECK(load < 0.02 * slack, "{:.4f}", load);
    });
  }
}

TEST_CASE("a rank that gets a small call every 5 ms uses under 10% of a core") {
  for (const JobOptions& job : as_processes(2, {})) {
    run(job, [](Rank& me) {
      reduce_one(me);
      const double load = load_of([&] {
        for (int call = 0; call < 200; ++call) {
          if (me.rank == 0) sleep_for(5ms);
          reduce_one(me);
        }
      });
      RANK_CHECK(load < 0.1 * slack, "{:.4f}", load);
    });
  }
}

// A control group, below the test's own, whose processes share half a core.
class HalfACore {
 public:
  HalfACore() {
    std::ifstream groups("/proc/self/cgroup");
    for (std::string line; folder_.empty() && std::getline(groups, line);) {
      if (!contains(line, ":cpu:") && !contains(line, ":cpu,")) continue;
      folder_ =
          fmt::format("/sys/fs/cgroup/cpu{}/tutti-test-{}", line.substr(line.find('/')), getpid());
    }
    std::error_code error;
    made_ = !folder_.empty() && std::filesystem::create_directory(folder_, error);
    if (made_) std::ofstream(folder_ / "cpu.cfs_quota_us") << 50'000;
  }
  HalfACore(const HalfACore&) = delete;
  ~HalfACore() {
    if (made_) rmdir(folder_.c_str());
  }

  bool made() const { return made_; }
  void enter() const {
    RANK_CHECK(std::ofstream(folder_ / "cgroup.procs") << getpid() << std::flush);
  }

 private:
  std::filesystem::path folder_;
  bool made_ = false;
};

// A rank that spun until its peer's next turn would spend milliseconds on each call.
TEST_CASE("under a quota of half a core, a call costs well under a millisecond of it") {
  const HalfACore group;
  if (!group.made()) {
    WARN("Skipped, because it needs root and the cpu controller of cgroup v1");
    return;
  }
  const int size = GENERATE(2, 4);
  for (JobOptions job : as_processes(size, {})) {
    job.before_init = [&](Rank&) { group.enter(); };
    run(job, [](Rank& me) {
      constexpr int calls = 1000;
      reduce_one(me);
      const std::clock_t before = std::clock();
      for (int call = 0; call < calls; ++call) reduce_one(me);
      const double each = static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC / calls;
      RANK_CHECK(each < 0.0005 * slack, "{:.6f} s", each);
    });
  }
}

}  // namespace
}  // namespace tutti::testing
