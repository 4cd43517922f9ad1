// The lane of a communicator's collectives. It runs them one after another, and finds out why when
// one of them stands still.
#pragma once

#include "lib/engine/coalescer.hpp"
#include "lib/engine/commit_loop.hpp"
#include "lib/engine/lane.hpp"
#include "lib/host/host_executor.hpp"

namespace tutti {

class CollectiveLane final : public Lane {
 public:
  CollectiveLane(Member& member, const Cluster& cluster);

  enum class Result : uint8_t { done, failed, not_begun };
  // Runs a blocking call on the caller's thread, if nothing else is in the lane. It throws a
  // failure that leaves the communicator usable.
  Result run(const Operation& operation);
  // Of the last collective; null unless the communicator survives.
  [[nodiscard]] Mask active() const { return commit_loop_ ? commit_loop_->active() : nullptr; }

 private:
  // A wait in which nothing has moved.
  struct Stall {
    double since;
    Stopwatch stopwatch;
  };

  // How a blocking caller's own operation has ended, once that caller has given up the wheel.
  struct Completion {
    std::atomic<bool> is_done = false;
    bool discarded = false;
    std::optional<Failure> failure;  // One that leaves the communicator usable.
  };

  bool advance() override;
  void check_stall() override;
  [[nodiscard]] bool awaits_message(int peer) const override;
  void discard(const Failure& cause) override;

  void enter_in_history(Work& work);
  void begin(const Operation& operation);
  bool execute(Backoff* backoff);
  void end();
  Result see_through(const Operation& operation);
  Result leave_with(Result result);
  void complete(bool discarded);
  [[nodiscard]] bool moved() const {
    return commit_loop_ ? commit_loop_->moved() : executor_.moved();
  }
  [[nodiscard]] bool is_recovering() const { return commit_loop_ && commit_loop_->is_recovering(); }
  void lose(int peer, Watchdog::Loss loss = {});
  void examine_recovery();
  void judge_wait(const std::function<std::string()>& cause);
  Failure explain(const BadMessage& bad);
  [[nodiscard]] std::string current_call() const;

  PlanCache plan_cache_;
  Executor executor_;
  std::unique_ptr<CommitLoop> commit_loop_;
  const Operation* current_ = nullptr;
  bool discarded_ = false;
  Completion* completion_ = nullptr;

  // Unless the current operation is a blocking caller's own: its work, and what remains of that.
  Work* work_ = nullptr;
  std::span<const Operation> remaining_;
  Coalescer coalescer_;

  std::optional<Stall> stall_;
  bool has_waited_ = false;
  bool has_warned_ = false;
};

}  // namespace tutti
