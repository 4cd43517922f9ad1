// The one deadline of an init. Every wait in init goes through it, so each can be interrupted, and
// tutti-info can show what init is waiting for.
#pragma once

#include "lib/control/waits.hpp"
#include "lib/settings/settings.hpp"

namespace tutti {

// In all of these, `awaited` completes "waiting for ...".
class InitDeadline : public Deadline {
 public:
  explicit InitDeadline(const Settings& settings)
      : Deadline(settings.timeout, settings.interrupt, settings.verbosity) {
    // The user's store may block, and so does a replacement's ping to a silent rank.
    if (settings.store || settings.rejoin) clock_thread_.emplace();
  }

  void set_rank(int rank) { who_ = fmt::format("rank {}", rank); }
  void set_awaited(std::string awaited) { awaited_ = std::move(awaited); }

  // `why` ends the text of the timeout.
  void shorten(double seconds, std::string why) {
    timeout_ = std::min(timeout_, seconds);
    why_shorter_ = "; " + std::move(why);
  }

  // These sleep until an entry fires, for a moment at most. They throw if init is interrupted.
  void wait(std::span<pollfd> entries, double seconds = max_sleep_seconds) {
    poll_for(entries, seconds);
    const auto describe = [&](std::string_view verb) {
      return Blame{fmt::format("{} {} in init, for {}", who_, verb, awaited_)};
    };
    listed_.describe(describe(fmt::format("has waited {:.0f} s", waited())).text);
    warn_if_long(describe);
    if (interrupted()) throw Failure(TUTTI_ABORTED, "init was interrupted");
  }
  void wait(pollfd entry) { wait(std::span(&entry, 1)); }
  void pause(pollfd entry = {-1, 0, 0}) { wait(std::span(&entry, 1), pause_seconds()); }
  // Between two tries: pauses, or throws the timeout.
  void retry(std::string awaited) {
    if (expired()) throw timeout(awaited);
    set_awaited(std::move(awaited));
    pause();
  }

  // `seconds` is for the timeout of another rank.
  [[nodiscard]] Failure timeout(std::string_view awaited,
                                std::optional<double> seconds = {}) const {
    return {TUTTI_TIMEOUT, fmt::format("init timed out after {} s, waiting for {}{}",
                                       seconds.value_or(timeout_), awaited, why_shorter_)};
  }

 private:
  std::optional<ClockThread> clock_thread_;
  ListedInit listed_;
  std::string why_shorter_;
  std::string who_ = "this process";
  std::string awaited_ = "its launcher or rank 0";
};

}  // namespace tutti
