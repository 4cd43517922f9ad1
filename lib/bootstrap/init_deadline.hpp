// The one deadline of an init. Every wait in it goes through here, so each can be interrupted.
#pragma once

#include <fmt/core.h>

#include <utility>

#include "lib/control/waits.hpp"
#include "lib/os/clock.hpp"
#include "lib/os/descriptor.hpp"
#include "lib/os/log.hpp"
#include "lib/os/thread.hpp"
#include "lib/settings/settings.hpp"

namespace tutti {

class InitDeadline {
 public:
  explicit InitDeadline(const Settings& settings)
      : timeout_(settings.timeout),
        silence_(settings.silence),
        interrupt_(settings.interrupt),
        verbosity_(settings.verbosity) {
    if (settings.store || settings.rejoin) keeper_.emplace();
  }

  double time() { return clock_.read(); }
  void set_rank(int rank) { who_ = fmt::format("rank {}", rank); }
  bool exhausted() { return time() >= timeout_; }
  // Also notes what is awaited, for the report of a long wait. `awaited` is as for `timeout`.
  bool exhausted(const std::function<std::string()>& awaited) {
    if (time() >= noted_at_ + max_sleep_seconds) {
      noted_at_ = time();
      awaited_ = awaited();
    }
    return exhausted();
  }
  // For how long to try a rank that is known to be listening.
  [[nodiscard]] double silence() const { return silence_; }

  // Throws if the caller wants an end.
  void heed_interrupt() {
    if (time() < asked_at_ + max_sleep_seconds / 2) return;
    asked_at_ = time();
    report_wait();
    if (interrupt_.requested()) throw Failure(TUTTI_ABORTED, "init was interrupted");
  }
  // Sleeps until an entry fires, for a nap at most.
  void wait(std::span<pollfd> entries, double seconds = max_sleep_seconds) {
    poll_for(entries, std::min(seconds, max_sleep_seconds));
    heed_interrupt();
  }
  void wait(pollfd entry) { wait(std::span(&entry, 1)); }
  // Between two tries. The pause grows with the time spent, so that it adds little to any wait.
  void pause(pollfd entry = {-1, 0, 0}) { wait(std::span(&entry, 1), 0.001 + time() / 8); }

  // `awaited` completes "waiting for ...".
  [[nodiscard]] Failure timeout(std::string_view awaited) const {
    return timeout(timeout_, awaited);
  }
  static Failure timeout(double seconds, std::string_view awaited) {
    return {TUTTI_TIMEOUT,
            fmt::format("init timed out after {} s, waiting for {}", seconds, awaited)};
  }

 private:
  void report_wait() {
    const std::string text =
        fmt::format("{} has waited {:.0f} s in init, for {}", who_, time(), awaited_);
    listed_.describe(text);
    if (time() >= long_wait_seconds && !std::exchange(has_warned_, true)) {
      log(verbosity_, TUTTI_LOG_WARN, text);
    }
  }

  double timeout_;
  double silence_;
  Interrupt interrupt_;
  int verbosity_;
  // The caller's store may block, and so does a replacement's question to a silent rank.
  std::optional<ClockThread> keeper_;
  Stopwatch clock_;
  double asked_at_ = 0;

  ListedInit listed_;
  std::string who_ = "this process";
  std::string awaited_ = "its launcher or rank 0";
  double noted_at_ = -forever;
  bool has_warned_ = false;
};

}  // namespace tutti
