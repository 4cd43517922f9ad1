// The lane of a communicator's collectives on host memory. It gives each call its signature, and
// runs the calls one after another on its executor.
#pragma once

#include "lib/engine/coalescer.hpp"
#include "lib/engine/lane.hpp"
#include "lib/engine/stall_monitor.hpp"

namespace tutti {

class CollectiveLane final : public Lane {
 public:
  CollectiveLane(ControlPlane& control, const ExecutorFactory& make_executor);

  enum class Result : uint8_t { done, failed, not_begun };
  // The fast path: runs a blocking call on the caller's thread, with no Work, if the lane is idle.
  // It throws a failure that leaves the communicator usable.
  Result run(const Operation& operation);
  // The fast path with a handle: if the lane is idle and the work is small collectives alone,
  // begins it in place of `post`.
  bool try_begin(Work& work);
  using Lane::is_idle;
  [[nodiscard]] Mask active() const { return executor_->active(); }

 private:
  // How a blocking caller's operation has ended, if that caller had stopped driving by then.
  struct Completion {
    std::atomic<bool> is_done = false;
    bool discarded = false;
    std::optional<Failure> failure;  // Executor::failure.
  };

  bool advance(Backoff* backoff) override;
  void check_stall() override;
  [[nodiscard]] bool awaits_message(LinkId link) const override {
    return current_ != nullptr && executor_->awaits_message(link);
  }
  bool discard(const Failure& cause) override;

  void begin(const Operation& operation);
  bool execute(Backoff* backoff);
  Result finish_blocking(const Operation& operation);
  Result leave_with(Result result);
  void complete(bool discarded);

  const std::unique_ptr<Executor> executor_;
  StallMonitor monitor_{control_, Traffic::collective, links_, *executor_};
  const Operation* current_ = nullptr;
  bool discarded_ = false;
  Completion* completion_ = nullptr;

  // Unless the current operation is a blocking caller's own: its work, and what remains of that.
  Work* work_ = nullptr;
  std::span<const Operation> remaining_;
  Coalescer coalescer_;
};

}  // namespace tutti
