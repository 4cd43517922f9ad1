// How a thread passes the time between two looks at its links: it spins, then yields, then sleeps.
// Where ranks outnumber the cores it never spins, since the peer may need this very core.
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

  // The start of a wait for a small message, which is all that most need. It stays clear of other
  // code and of the clock, because after a switch of process every page is slow to reach.
  const Message* spin_peek(Link& link) {
    if (awake_seconds_ == 0) return link.peek();
    if (!oversubscribed_) return link.spin_peek();
    for (int yields = 0;; ++yields) {
      const Message* message = link.peek();
      if (message != nullptr || yields == spin_yields) return message;
      if (suspicion_ == 0 && ++untimed_ % yields_for_each_timed != 0) {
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
    // Time passes cheaply while other ranks run, and their turns at a large call may be long.
    const bool tired = waited >= awake_seconds_ && ++yields_ > oversubscribed_yields;
    return !tired && awake_seconds_ > 0 && moment >= no_yield_before_ && sched_yield() == 0;
  }

 private:
  static constexpr double spin_seconds = 20e-6;
  static constexpr int spin_yields = 4;
  static constexpr int oversubscribed_yields = 16;
  static constexpr unsigned yields_for_each_timed = 16;
  static constexpr double time_slice_seconds = 700e-6;
  static constexpr int enough_suspicion = 12;

  // A thread that computes keeps the core for its whole time slice after a yield, whereas a sleeper
  // is let in as soon as it is woken. So once that has happened a few times, this refuses for a
  // while, which grows for as long as it keeps happening.
  [[gnu::noinline]] bool timed_yield(double moment) {
    if (moment < no_yield_before_) return false;
    sched_yield();
    const bool slow = now() - moment > time_slice_seconds;
    suspicion_ = std::clamp(suspicion_ + (slow ? 4 : -1), 0, enough_suspicion);
    if (suspicion_ == 0) refusal_seconds_ = time_slice_seconds;
    if (suspicion_ == enough_suspicion) {
      refusal_seconds_ = std::min(2 * refusal_seconds_, max_sleep_seconds);
      no_yield_before_ = now() + refusal_seconds_;
    }
    return true;
  }

  double awake_seconds_;
  bool oversubscribed_;
  unsigned untimed_ = 0;
  int suspicion_ = 0;
  double no_yield_before_ = 0;
  double refusal_seconds_ = time_slice_seconds;
  int yields_ = 0;
  double began_ = 0;
};

}  // namespace tutti
