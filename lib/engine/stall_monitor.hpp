// Finds out why a collective stands still, and ends the wait if a peer is lost, the calls differ,
// or the timeout has passed. Only the collective lane's driver uses it.
#pragma once

#include "lib/control/watchdog.hpp"
#include "lib/engine/links.hpp"
#include "lib/membership/control_plane.hpp"

namespace tutti {

class StallMonitor {
 public:
  StallMonitor(ControlPlane& control, Links& links, Executor& executor)
      : control_(control), links_(links), executor_(executor), watchdog_(control.endpoint) {}

  // Call this before each sleep. `blocks` says whether a caller is waiting for the call.
  void check(double timeout, bool blocks);
  void on_bad_message(const BadMessage& bad);
  void on_progress() { deadline_.reset(); }
  void on_call_end() {
    if (!has_slept_) [[likely]] {
      return;
    }
    control_.waits.set_collective(-1);
    deadline_.reset();
    has_slept_ = false;
  }

 private:
  void on_loss(int peer, Watchdog::Loss loss = {});
  void check_deadline(std::string_view joint, const std::function<Blame()>& find_cause);
  [[nodiscard]] std::string current_call() const { return control_.history.snapshot().last_call(); }

  bool has_slept_ = false;
  ControlPlane& control_;
  Links& links_;
  Executor& executor_;
  Watchdog watchdog_;
  // The timeout counts from the last progress, which was at `since_`.
  std::optional<Deadline> deadline_;
  double since_ = 0;
};

}  // namespace tutti
