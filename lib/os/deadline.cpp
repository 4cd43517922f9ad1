#include "lib/os/deadline.hpp"

#include <utility>

#include "lib/os/callback.hpp"

namespace tutti {

std::optional<Failure> Deadline::check(const Describe& describe) {
  const bool is_late = expired();
  if (!is_late && !interrupted()) {
    warn_if_long(describe);
    return std::nullopt;
  }
  const Blame blame =
      describe(is_late ? fmt::format("timed out after {} s", timeout_) : "was interrupted");
  return Failure(is_late ? TUTTI_TIMEOUT : TUTTI_ABORTED, blame.text, is_late ? blame.rank : -1);
}

void Deadline::warn_if_long(const Describe& describe) {
  if (waited() < long_wait_seconds || std::exchange(has_warned_, true)) return;
  log(verbosity_, TUTTI_LOG_WARN, describe(fmt::format("has waited {} s", long_wait_seconds)).text);
}

bool Deadline::is_interrupt_due() const {
  return interrupt_.callback != nullptr && now() - asked_at_ >= max_sleep_seconds / 2 &&
         !CallbackScope::is_active();
}

// The callback is normally quick, but Python's blocks behind a busy thread. Once it has blocked on
// this thread, a ClockThread makes the time of its later runs count towards timeouts.
bool Deadline::interrupted() {
  if (!is_interrupt_due()) return false;
  thread_local bool has_blocked = false;
  std::optional<ClockThread> clock_thread;
  if (has_blocked) clock_thread.emplace();
  const double began = now();
  const CallbackScope scope;
  const bool requested = interrupt_.callback(interrupt_.context) != 0;
  asked_at_ = now();
  has_blocked |= now() - began > Stopwatch::longest_gap;
  return requested;
}

}  // namespace tutti
