// Whether a communicator has failed on this rank, and the first cause. A failure is final. Any
// thread may call any method.
#pragma once

#include "lib/control/context.hpp"

namespace tutti {

// How long the service thread may take to get a CPU on an oversubscribed host.
inline constexpr double service_delay_seconds = 5;

class FailureState {
 public:
  using Callback = std::function<void(const Failure&)>;

  explicit FailureState(Context& context) : context_(context) {}

  [[nodiscard]] bool is_set() const { return is_set_.load(std::memory_order_acquire); }
  // Fails the communicator on every rank. Only the first failure counts.
  void set(const Failure& failure);
  // For an error of this rank's own. If the communicator survives, the others go on without it.
  void set_local(const Failure& failure);
  // Fails this rank alone, because the others have gone on or may have. They ignore it from now on.
  void fence(std::string_view cause) {
    leave(own({TUTTI_PEER_LOST, std::string(cause)}, " is fenced"));
  }
  [[nodiscard]] bool is_fenced() const { return is_fenced_; }
  void throw_if_fenced() const;

  // The first cause, once `is_set` or `is_fenced`. It waits a moment for the peers to be told: a
  // caller that gets an error is likely to exit, and a peer that had not heard the cause would then
  // blame this rank.
  Failure cause();
  // The first cause with no such wait, or nothing.
  [[nodiscard]] std::optional<Failure> peek() const;
  // Ends the wait in `cause` within `seconds`.
  void announced_within(double seconds);
  // Calls back when the communicator fails, or at once if it has.
  void subscribe(Callback callback);

  // The endpoint sets the first, to tell the peers. If the communicator survives, the membership
  // sets the second, to end this rank's part as its death would.
  std::function<void()> announce;
  std::function<void()> leave_view;

 private:
  [[nodiscard]] Failure own(const Failure& failure, std::string_view verb = "") const;
  void leave(const Failure& failure);

  Context& context_;
  std::atomic<bool> is_set_ = false;
  std::atomic<bool> is_fenced_ = false;
  std::atomic<double> announced_by_ = 0;
  mutable std::mutex mutex_;
  std::optional<Failure> failure_;
  std::optional<Failure> why_fenced_;
  std::vector<Callback> callbacks_;
};

}  // namespace tutti
