// The search for the fastest method, on times that the test makes up.
#include <catch2/catch.hpp>
#include <functional>
#include <random>

#include "algorithms/catalogue.hpp"
#include "lib/host/method_search.hpp"

namespace tutti {
namespace {

const Algorithm* algorithm_at(size_t index) {
  return &algorithms::catalogue(Collective::allreduce)[index];
}

class SearchRun {
 public:
  using Machine = std::function<int64_t(const Method&)>;

  // Returns the mean time of the calls.
  double run(
      int calls, const Machine& time_of,
      const Machine& time_after = [](const Method&) { return 0; }) {
    int64_t total = 0;
    for (int call = 0; call < calls; ++call) {
      const bool is_timed = search.count_call();
      const Method method = is_timed ? search.next(last_) : search.best();
      const int64_t time = time_of(method);
      if (is_timed) last_ = {time, time + time_after(method)};
      total += time;
    }
    return static_cast<double>(total) / calls;
  }

  MethodSearch search{{algorithm_at(0)},
                      std::array<Method, 5>{{{algorithm_at(1)},
                                             {.flips_streaming = true},
                                             {.single_copy = true},
                                             {algorithm_at(2)},
                                             {algorithm_at(0)}}},
                      false};

 private:
  CallTimes last_;
};

TEST_CASE("a search finds the fastest method, and follows the machine when that changes") {
  SearchRun job;
  job.run(500, [](const Method& method) {
    return 1000 - (method.algorithm == algorithm_at(2) ? 200 : 0) - (method.single_copy ? 300 : 0) +
           (method.flips_streaming ? 100 : 0);
  });
  CHECK(job.search.best() == Method{algorithm_at(2), false, true});
  job.run(5000, [](const Method& method) {
    return 1000 - (method.algorithm == algorithm_at(0) ? 200 : 0) + (method.single_copy ? 300 : 0);
  });
  CHECK(job.search.best() == Method{algorithm_at(0)});
}

TEST_CASE("what a method costs after the call counts, but a long computation does not") {
  const auto time_of = [](const Method& method) { return method.single_copy ? 700 : 1000; };
  SearchRun tight;
  tight.run(2000, time_of, [](const Method& method) { return method.single_copy ? 1500 : 200; });
  CHECK(!tight.search.best().single_copy);

  std::mt19937 random(2);
  SearchRun busy;
  busy.run(2000, time_of, [&](const Method&) { return 1'000'000 + random() % 500'000; });
  CHECK(busy.search.best() == Method{algorithm_at(0), false, true});
}

TEST_CASE("trials of slow methods cost a few percent at first, and then next to nothing") {
  SearchRun job;
  const auto time_of = [](const Method& method) {
    return method == Method{algorithm_at(0)} ? 1000 : 4000;
  };
  CHECK(job.run(7, time_of) == 1000);
  CHECK(job.run(1000, time_of) < 1030);
  CHECK(job.run(200'000, time_of) < 1002);
}

TEST_CASE("calls that other load delays seldom let a slow method win") {
  std::mt19937 random(1);
  int slow_calls = 0;
  for (int jobs = 0; jobs < 50; ++jobs) {
    SearchRun().run(2000, [&](const Method& method) {
      slow_calls += int{method.single_copy};
      return (method.single_copy ? 3000 : 1000) + (random() % 4 == 0 ? random() % 10'000 : 0);
    });
  }
  CHECK(slow_calls < 50 * 2000 / 50);
}

}  // namespace
}  // namespace tutti
