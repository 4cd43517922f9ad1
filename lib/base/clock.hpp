// Time, in seconds. A double holds the infinite timeout too.
#pragma once

#include <algorithm>
#include <chrono>
#include <limits>

namespace tutti {

inline constexpr double forever = std::numeric_limits<double>::infinity();
// The longest sleep of anyone who has a deadline or an interrupt callback to look at.
inline constexpr double nap_seconds = 0.1;

inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline std::chrono::nanoseconds as_duration(double seconds) {
  return std::chrono::nanoseconds(static_cast<int64_t>(std::clamp(seconds, 0.0, 1e9) * 1e9));
}

// Counts the time for which this process was running. Its owner reads it at least once in each nap,
// so a much longer gap means that the process itself was stopped, which is no peer's fault.
class Stopwatch {
 public:
  double read() {
    const double moment = now();
    elapsed_ += std::min(moment - last_, 5 * nap_seconds);
    last_ = moment;
    return elapsed_;
  }

 private:
  double last_ = now();
  double elapsed_ = 0;
};

}  // namespace tutti
