#include "lib/control/failure_state.hpp"

#include "lib/os/callback.hpp"

namespace tutti {

void FailureState::set(const Failure& failure) {
  std::unique_lock lock(mutex_);
  if (failure_) return;
  failure_ = failure;
  announced_by_ = now() + service_delay_seconds;
  is_set_.store(true, std::memory_order_release);
  const std::vector<Callback> callbacks = std::move(callbacks_);
  lock.unlock();

  // The log comes first, since the announcement releases callers, who may then exit.
  log(context_.settings.verbosity, TUTTI_LOG_ERROR, failure.what());
  announce();
  context_.notifier.notify();
  context_.wake_lanes();
  for (const Callback& callback : callbacks) callback(failure);
}

Failure FailureState::own(const Failure& failure, std::string_view verb) const {
  const std::string who = context_.roster().describe(context_.rank);
  return {failure.status(), fmt::format("{}{}: {}", who, verb, failure.what()), context_.rank};
}

void FailureState::set_local(const Failure& failure) {
  leave_view && !is_set() ? leave(own(failure)) : set(own(failure));
}

// The flag is set before the failure, so that no message carries the failure without the flag.
void FailureState::leave(const Failure& failure) {
  if (const std::lock_guard lock(mutex_); !why_fenced_) why_fenced_ = failure;
  is_fenced_ = true;
  if (leave_view) leave_view();
  set(failure);
}

void FailureState::throw_if_fenced() const {
  const std::lock_guard lock(mutex_);
  if (why_fenced_) throw Failure(*why_fenced_);
}

Failure FailureState::cause() {
  const bool may_wait = !context_.service.is_current_thread() && !CallbackScope::is_active();
  while (may_wait) {
    const double until = announced_by_;
    if (now() >= until) break;
    context_.notifier.wait_for(until - now(), [&] { return announced_by_ != until; });
  }
  // The thread that has fenced this rank may have yet to set the failure.
  const std::lock_guard lock(mutex_);
  return failure_ ? *failure_ : why_fenced_.value();
}

std::optional<Failure> FailureState::peek() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void FailureState::announced_within(double seconds) {
  announced_by_ = now() + seconds;
  context_.notifier.notify();
}

void FailureState::subscribe(Callback callback) {
  std::unique_lock lock(mutex_);
  if (!failure_) return callbacks_.push_back(std::move(callback));
  lock.unlock();
  callback(*failure_);
}

}  // namespace tutti
