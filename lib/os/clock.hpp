// Time, in seconds. A double holds the infinite timeout too.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <limits>
#include <memory>

namespace tutti {

inline constexpr double forever = std::numeric_limits<double>::infinity();
// The longest sleep of a thread that has a deadline or an interrupt callback to check.
inline constexpr double max_sleep_seconds = 0.1;

inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline std::chrono::nanoseconds as_duration(double seconds) {
  return std::chrono::nanoseconds(static_cast<int64_t>(std::clamp(seconds, 0.0, 1e9) * 1e9));
}

// While one of these exists, a thread measures the time for which the process runs. Code that runs
// a user's callback which may block holds one, so that the callback's time counts towards timeouts.
class ClockThread {
 public:
  ClockThread();
  // All the seconds that have been measured in this process.
  static double measured() { return measured_; }

 private:
  class Thread;

  static inline std::atomic<double> measured_ = 0;
  std::shared_ptr<Thread> thread_;
};

// Counts the time for which this process was running. Its owner reads it at least once in every
// `max_sleep_seconds`, or holds a ClockThread. A much longer gap therefore means that the process
// itself was stopped, which is no peer's fault.
class Stopwatch {
 public:
  static constexpr double longest_gap = 5 * max_sleep_seconds;

  double read() {
    const double moment = now();
    const double measured = ClockThread::measured();
    elapsed_ += std::min(moment - last_, longest_gap + measured - last_measured_);
    last_ = moment;
    last_measured_ = measured;
    return elapsed_;
  }

 private:
  double last_ = now();
  double last_measured_ = ClockThread::measured();
  double elapsed_ = 0;
};

}  // namespace tutti
