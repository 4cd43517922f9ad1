// How a thread passes the time between two polls of its links: it spins, then yields, then sleeps.
// On an oversubscribed host it never spins, since the peer may need this very CPU.
#pragma once

#include <sched.h>

#include <tutti/transport.hpp>

#include "lib/os/clock.hpp"

namespace tutti {

class Backoff {
 public:
  // `awake_seconds` is how long a wait lasts before the thread sleeps.
  Backoff(double awake_seconds, bool oversubscribed)
      : awake_seconds_(awake_seconds), oversubscribed_(oversubscribed) {}

  // The first microsecond of a wait, which is all that most small messages need. It calls no other
  // code and reads no clock, because after a context switch every page is slow to reach.
  const Message* spin_peek(Link& link) {
    if (awake_seconds_ == 0) return link.peek();
    if (!oversubscribed_) return link.spin_peek();
    for (int yields = 0;; ++yields) {
      const Message* message = link.peek();
      if (message != nullptr || yields == spin_yields) return message;
      if (penalty_ == 0 && ++untimed_ % yields_for_each_timed != 0) {
        sched_yield();
      } else if (!timed_yield(now())) {
        return nullptr;
      }
    }
  }

  // A new wait begins.
  void reset() {
    yields_ = 0;
    began_ = 0;
  }

  // Returns false when it is time to sleep.
  bool pause() {
    const double moment = now();
    if (began_ == 0) began_ = moment;
    const double waited = moment - began_;
    if (!oversubscribed_) {
      if (waited >= awake_seconds_) return false;
      return waited < spin_seconds || timed_yield(moment) || awake_seconds_ == forever;
    }
    // Yielding is cheap while other ranks run, and their turns at a large call may be long.
    const bool is_over = waited >= awake_seconds_ && ++yields_ > oversubscribed_yields;
    return !is_over && awake_seconds_ > 0 && moment >= no_yield_before_ && sched_yield() == 0;
  }

 private:
  static constexpr double spin_seconds = 20e-6;
  static constexpr int spin_yields = 4;
  static constexpr int oversubscribed_yields = 16;
  static constexpr unsigned yields_for_each_timed = 16;
  static constexpr double time_slice_seconds = 700e-6;
  static constexpr int max_penalty = 12;

  // After a yield, a thread that computes keeps the CPU for its whole time slice, whereas a sleeper
  // runs as soon as it is woken. So after a few slow yields this returns false for a period, which
  // doubles for as long as yields stay slow.
  [[gnu::noinline]] bool timed_yield(double moment) {
    if (moment < no_yield_before_) return false;
    sched_yield();
    const bool slow = now() - moment > time_slice_seconds;
    penalty_ = std::clamp(penalty_ + (slow ? 4 : -1), 0, max_penalty);
    if (penalty_ == 0) no_yield_seconds_ = time_slice_seconds;
    if (penalty_ == max_penalty) {
      no_yield_seconds_ = std::min(2 * no_yield_seconds_, max_sleep_seconds);
      no_yield_before_ = now() + no_yield_seconds_;
    }
    return true;
  }

  double awake_seconds_;
  bool oversubscribed_;
  unsigned untimed_ = 0;
  int penalty_ = 0;
  double no_yield_before_ = 0;
  double no_yield_seconds_ = time_slice_seconds;
  int yields_ = 0;
  double began_ = 0;
};

}  // namespace tutti
