// The CPU cost of waiting. The limits are on CPU time, which a slow machine hardly changes.
#include <catch2/catch.hpp>
#include <filesystem>
#include <fstream>
#include <iterator>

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

TEST_CASE("ranks that wait for a late rank use under 2% of a core") {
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

bool write_to(const std::filesystem::path& file, const std::string& text) {
  return static_cast<bool>(std::ofstream(file, std::ios::in) << text << std::flush);
}

// A cgroup, below the test's own, whose processes share half a core.
class HalfACore {
 public:
  HalfACore() {
    std::ifstream groups("/proc/self/cgroup");
    for (std::string line; folder_.empty() && std::getline(groups, line);) {
      const std::string own = line.substr(line.find('/') + 1);
      if (contains(line, ":cpu:") || contains(line, ":cpu,")) {
        made_ = make_below("/sys/fs/cgroup/cpu/" + own) &&
                write_to(folder_ / "cpu.cfs_quota_us", "50000");
      } else if (line.starts_with("0::")) {  // Version 2 is listed last.
        // Only a threaded group may be limited apart from the processes of its parent.
        made_ = make_below("/sys/fs/cgroup/" + own) &&
                write_to(folder_ / "cgroup.type", "threaded") && hand_down_cpu_controller(own) &&
                write_to(folder_ / "cpu.max", "50000 100000");
      }
    }
  }
  HalfACore(const HalfACore&) = delete;
  ~HalfACore() {
    rmdir(folder_.c_str());
    for (; !changed_.empty(); changed_.pop_back()) write_to(changed_.back(), "-cpu");
  }

  bool made() const { return made_; }
  void enter() const { RANK_CHECK(write_to(folder_ / "cgroup.procs", std::to_string(getpid()))); }

 private:
  bool make_below(const std::filesystem::path& parent) {
    folder_ = parent / fmt::format("tutti-test-{}", getpid());
    std::error_code ignored;
    return std::filesystem::create_directory(folder_, ignored);
  }

  // A cgroup has a controller only if each of its ancestors enables it for its children.
  bool hand_down_cpu_controller(const std::string& own) {
    std::filesystem::path group = "/sys/fs/cgroup";
    for (const auto& name : std::filesystem::path("./" + own)) {
      const auto file = (group /= name) / "cgroup.subtree_control";
      std::ifstream words(file);
      if (std::count(std::istream_iterator<std::string>(words), {}, "cpu") != 0) continue;
      if (!write_to(file, "+cpu")) return false;
      changed_.push_back(file);
    }
    return true;
  }

  std::filesystem::path folder_;
  std::vector<std::filesystem::path> changed_;
  bool made_ = false;
};

// A rank that spun until its peer's next time slice would spend milliseconds on each call.
TEST_CASE("under a quota of half a core, a call costs well under a millisecond of it") {
  const HalfACore group;
  if (!group.made()) {
    return fmt::print("Skipped, because it needs root and the cpu controller of cgroups\n");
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
