// How a thread passes the time between two looks at its links: it spins, then yields, then sleeps.
#pragma once

#include <sched.h>

#include "lib/base/clock.hpp"

namespace tutti {

class Backoff {
 public:
  struct Policy {
    double spin_seconds;   // Without yielding.
    double awake_seconds;  // In all.
    int min_yields;        // Time passes cheaply in a yield that lets another rank run.
  };

  explicit Backoff(const Policy& policy) : policy_(policy) {}

  void reset() { *this = Backoff(policy_); }

  // Returns false when it is time to sleep. A short wait reads no clock.
  bool pause() {
    if (policy_.spin_seconds > 0 && ++spins_ < spins_before_the_clock) return spin();
    if (yields_ < policy_.min_yields) return yield();
    const double moment = now();
    if (began_ == 0) began_ = moment;
    if (moment - began_ < policy_.spin_seconds) return spin();
    return moment - began_ < policy_.awake_seconds && yield();
  }

 private:
  static constexpr int64_t spins_before_the_clock = 32;

  static bool spin() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#else
    asm volatile("isb");
#endif
    return true;
  }

  bool yield() {
    ++yields_;
    sched_yield();
    return true;
  }

  Policy policy_;
  int64_t spins_ = 0;
  int64_t yields_ = 0;
  double began_ = 0;
};

}  // namespace tutti
