// The limits of a slow wait, such as one for a peer to start or to answer: its timeout, the user's
// interrupt callback, and the warning about a long wait. backoff.hpp is for the fast waits on
// links.
#pragma once

#include <functional>
#include <optional>

#include "lib/os/clock.hpp"
#include "lib/os/log.hpp"
#include "lib/os/thread.hpp"

namespace tutti {

// A wait is logged, once, when it has lasted this long.
inline constexpr double long_wait_seconds = 30;

struct Interrupt {
  tutti_interrupt_callback callback = nullptr;
  void* context = nullptr;
};

// Why a wait goes on, and the rank that it is due to, or -1.
struct Blame {
  std::string text;
  int rank = -1;
};

class Deadline {
 public:
  // Builds a sentence around a verb phrase such as "timed out after 5 s" or "was interrupted".
  using Describe = std::function<Blame(std::string_view verb)>;

  explicit Deadline(double timeout, Interrupt interrupt = {}, int verbosity = 0)
      : timeout_(timeout), interrupt_(interrupt), verbosity_(verbosity) {}

  // Seconds so far, without the time for which this process was stopped.
  double waited() { return stopwatch_.read(); }
  bool expired() { return waited() >= timeout_; }
  // The sleep between two tries. It grows with the wait, so it adds little delay to any wait.
  double pause_seconds() { return std::min(max_sleep_seconds, 250e-6 + waited() / 8); }
  // Returns the failure that ends the wait, if there is one. Warns of a long wait.
  std::optional<Failure> check(const Describe& describe);

  // Any thread may call these two. `interrupted` runs the callback if it is due.
  [[nodiscard]] bool is_interrupt_due() const;
  bool interrupted();

 protected:
  void warn_if_long(const Describe& describe);

  double timeout_;

 private:
  const Interrupt interrupt_;
  const int verbosity_;
  Stopwatch stopwatch_;
  std::atomic<double> asked_at_ = now();
  bool has_warned_ = false;
};

}  // namespace tutti
