// Helpers for the tests of failures.
#pragma once

#include <unistd.h>

#include <chrono>
#include <thread>

#include "tests/support/hosts.hpp"
#include "tests/support/trial.hpp"

namespace tutti::testing {

using namespace std::chrono_literals;
using std::this_thread::sleep_for;

// A `silence` or a timeout that is short enough for a test to wait for, and long enough not to
// expire on a loaded machine.
inline constexpr double short_seconds = sanitized ? 3 : 1.5;
inline const std::string short_setting = std::to_string(short_seconds);
inline constexpr std::chrono::duration<double> beyond_short{short_seconds + 1};

// With no timeouts, a failure that tutti does not detect hangs the job until its deadline, and so
// fails the test.
inline const Settings patient{{"timeout", "inf"}, {"silence", "inf"}};

inline Settings operator+(Settings base, const Settings& more) {
  for (const auto& [key, value] : more) base[key] = value;
  return base;
}

// The jobs of `on_each_transport` whose ranks can be killed or stopped one by one.
inline std::vector<JobOptions> as_processes(int size, const Settings& settings = patient) {
  std::vector<JobOptions> jobs = on_each_transport(size, settings);
  std::erase_if(jobs, [](const JobOptions& job) { return job.threads; });
  return jobs;
}

// Whether to run the next job. Jobs start slowly under a sanitizer, so there a test with dozens of
// them runs only every fifth.
inline bool is_sampled() {
  static int turn = 0;
  return !sanitized || turn++ % 5 == 0;
}

// Rank r runs on host r modulo `count`.
inline JobOptions across(const Hosts& hosts, int count, int size, const Settings& settings) {
  return {.size = size,
          .settings = settings + Settings{{"address", Hosts::ipv4(0) + ":29500"}},
          .before_init = [&hosts, count](Rank& me) { hosts.enter(me.rank % count); }};
}

// The rank that the last error says is lost, or -1.
inline int blamed_rank() {
  const std::string text = tutti_last_error();
  const size_t end = text.find(") is lost");
  return end == std::string::npos ? -1 : std::stoi(text.substr(text.rfind("rank ", end) + 5));
}

#define RANK_BLAMES(call, culprit, ...)                                                 \
  (RANK_FAILS(call, TUTTI_PEER_LOST __VA_OPT__(, ) __VA_ARGS__),                        \
   RANK_CHECK(blamed_rank() == (culprit) && tutti_last_error_rank() == (culprit), "{}", \
              tutti_last_error()))

inline tutti_status barrier(const Rank& me) { return tutti_barrier(me.comm, nullptr, nullptr); }

// Makes a blocking call. Checks its result if it succeeds, and its inputs and guard bytes in any
// case. Then overwrites the buffers, so that a peer that still reads them gets a wrong result.
inline tutti_status attempt(const Rank& me, const Call& call, const Placement& placement = {},
                            const tutti_options& options = {}) {
  me.note(describe(call, placement));
  const Trial trial(me.comm, call, placement);
  const tutti_status status = trial.post(nullptr, options);
  status == TUTTI_OK ? trial.verify() : trial.verify_surroundings();
  trial.spoil();
  return status;
}

// Reduces large buffers until a call fails, or until rank 0 sees the signal "enough". Each rank
// signals "under way" after its first call.
inline tutti_status keep_reducing(const Rank& me, const Placement& placement = {}) {
  for (uint64_t round = 0;; ++round) {
    tutti_status status = attempt(me, {.count = 400'000, .seed = round}, placement);
    int32_t enough = me.board.count("enough");
    if (status == TUTTI_OK) {
      status = tutti_broadcast(me.comm, &enough, &enough, 1, TUTTI_INT32, 0, nullptr, nullptr);
    }
    if (round == 0) me.signal("under way");
    if (status != TUTTI_OK || enough != 0) return status;
  }
}

[[noreturn]] inline void sleep_until_killed() {
  for (;;) pause();
}

class Timer {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

}  // namespace tutti::testing
