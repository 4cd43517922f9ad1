// How a thread passes the time between two looks at its links: it spins, then yields, then sleeps.
#pragma once

#include <sched.h>

#include "lib/base/clock.hpp"

namespace tutti {

class Backoff {
 public:
  // `awake_seconds` is how long a wait lasts before the thread sleeps.
  Backoff(double awake_seconds, bool crowded)
      : spin_seconds_(crowded ? 0 : std::min(awake_seconds, max_spin_seconds)),
        awake_seconds_(awake_seconds),
        min_yields_(crowded && awake_seconds > 0 ? crowded_yields : 0) {}

  // Whether it pays to look again at once, which it does not if the peer needs this core.
  [[nodiscard]] bool spins() const { return spin_seconds_ > 0; }

  // A new wait begins.
  void reset() {
    yields_ = 0;
    began_ = 0;
  }

  // Returns false when it is time to sleep.
  bool pause() {
    const double moment = now();
    if (began_ == 0) began_ = moment;
    if (moment - began_ < spin_seconds_) return true;
    if (moment - began_ >= awake_seconds_ && yields_ >= min_yields_) return false;
    if (moment < no_yield_before_) return awake_seconds_ == forever;
    ++yields_;
    sched_yield();
    // A thread that computes keeps the core for its whole time slice after a yield, whereas a
    // sleeper is let in as soon as it is woken. So while there is one about, this sleeps instead.
    const double lost = std::min(now() - moment, max_slice_seconds);
    if (lost > min_slice_seconds) no_yield_before_ = moment + 20 * lost;
    return true;
  }

 private:
  static constexpr double max_spin_seconds = 20e-6;
  static constexpr double min_slice_seconds = 700e-6;
  static constexpr double max_slice_seconds = 5e-3;
  // Time passes cheaply in a yield that lets another rank run.
  static constexpr int crowded_yields = 16;

  double spin_seconds_;
  double awake_seconds_;
  int min_yields_;
  int64_t yields_ = 0;
  double began_ = 0;
  double no_yield_before_ = 0;
};

}  // namespace tutti
