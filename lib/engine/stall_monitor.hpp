// Finds out why a collective stands still, and ends the wait if a peer is lost, the calls differ,
// or the timeout has passed. Only the lane's driver uses it.
#pragma once

#include "lib/control/watchdog.hpp"
#include "lib/engine/links.hpp"
#include "lib/membership/control_plane.hpp"

namespace tutti {

class StallMonitor {
 public:
  StallMonitor(ControlPlane& control, Traffic traffic, Links& links, Executor& executor)
      : control_(control),
        traffic_(traffic),
        links_(links),
        executor_(executor),
        watchdog_(control.endpoint, traffic) {}

  // Call this before each sleep. `blocks` says whether a caller is waiting for the call.
  // `gpu_calls` is that of the Operation.
  void check(double timeout, bool blocks, uint64_t gpu_calls = unknown_gpu_calls);
  void on_bad_message(const BadMessage& bad);
  void on_progress() { deadline_.reset(); }
  void on_call_end() {
    if (!has_slept_) [[likely]] {
      return;
    }
    control_.waits.set_collective(traffic_, -1);
    deadline_.reset();
    has_slept_ = false;
  }

 private:
  void on_loss(int peer, Watchdog::Loss loss = {});
  void on_other_memory(int peer);
  void check_deadline(std::string_view joint, const std::function<Blame()>& find_cause);
  [[nodiscard]] std::string current_call() const {
    return control_.history_of(traffic_).snapshot().last_call();
  }

  bool has_slept_ = false;
  ControlPlane& control_;
  const Traffic traffic_;
  Links& links_;
  Executor& executor_;
  Watchdog watchdog_;
  // The timeout counts from the last progress, which was at `since_`.
  std::optional<Deadline> deadline_;
  double since_ = 0;
};

}  // namespace tutti
