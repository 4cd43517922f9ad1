#include "lib/engine/lane.hpp"

namespace tutti {
namespace {

constexpr auto tick = std::chrono::milliseconds(1);
constexpr int ticks_before_parking = 10;

// How long a waiter stays awake. The progress thread may be taking time from a caller that
// computes.
constexpr double callers_seconds = 200e-6;
constexpr double progress_seconds = 20e-6;

Backoff backoff_for(const Context& context, double awake_seconds) {
  return {context.settings.spin.value_or(awake_seconds), context.roster().oversubscription() > 1};
}

}  // namespace

Failure failed_earlier(const Failure& cause) {
  return {cause.status(), fmt::format("failed earlier: {}", cause.what()), cause.rank(), true};
}

Lane::Lane(ControlPlane& control, Traffic traffic)
    : control_(control),
      links_(control.endpoint, traffic),
      callers_backoff_(backoff_for(control, callers_seconds)),
      traffic_(traffic),
      progress_backoff_(backoff_for(control, progress_seconds)),
      interrupt_(forever, control.settings.interrupt) {
  if (!control.settings.trace.empty()) trace_.emplace(control, traffic);
}

void Lane::start_progress_thread() {
  if (has_thread_) return;
  const std::lock_guard lock(mutex_);
  if (has_thread_ || stopping_) return;
  thread_ = start_thread("tutti-progress", control_.settings.cpus, [this] { progress(); });
  has_thread_ = true;
}

void Lane::post(Work& work, size_t parts) {
  {
    const std::lock_guard lock(mutex_);
    posted_.push_back(&work);
    state_ += parts * one_part;
    has_posted_ = true;
  }
  if (asleep_) links_.wake();
}

Work* Lane::pop_posted() {
  const std::lock_guard lock(mutex_);
  Work* work = posted_[first_posted_++];
  if (2 * first_posted_ >= posted_.size()) {
    posted_.erase(posted_.begin(), posted_.begin() + static_cast<ptrdiff_t>(first_posted_));
    first_posted_ = 0;
    has_posted_ = !posted_.empty();
  }
  return work;
}

void Lane::start_in_background(const Work& work) {
  if (work.bytes() > small_work_bytes) return wake_progress_thread();
  // Anything that was posted before may be large.
  if (state_ == one_part && poll()) return;
  start_soon();
}

void Lane::start_soon() {
  const std::lock_guard lock(mutex_);
  start_ticking();
}

void Lane::request_progress() {
  start_progress_thread();
  if ((state_.fetch_or(progress_requested) & driven) == 0) wake_progress_thread();
}

void Lane::wake_progress_thread() {
  if (asleep_) links_.wake();
  const std::lock_guard lock(mutex_);
  ticks_left_ = ticks_before_parking;
  is_woken_ = true;
  progress_wakeup_.notify_one();
}

void Lane::start_ticking() {
  if (ticks_left_.exchange(ticks_before_parking) == 0) progress_wakeup_.notify_one();
}

bool Lane::poll() {
  if (!try_drive()) return false;
  advance_or_fail();
  stop_driving();
  return true;
}

void Lane::refuse_if_reentered() const {
  if (waiting_driver_.load(std::memory_order_relaxed) != std::this_thread::get_id()) return;
  refuse(
      "this thread is already waiting in the communicator; a signal handler must not block in it");
}

void Lane::wait(const Work& work, double deadline) {
  wait_until([&] { return work.is_done(traffic_); }, deadline);
}

void Lane::wait_for_driver(const std::function<bool()>& done, double deadline) {
  std::unique_lock lock(mutex_);
  ++waiters_;
  if (asleep_) links_.wake();
  changed_.wait_for(lock, as_duration(std::min(max_sleep_seconds, deadline - now())),
                    [&] { return done() || (state_ & driven) == 0; });
  --waiters_;
}

void Lane::wake_next_driver() {
  // The progress thread may have looked just before, but will then look once more.
  if (waiters_ == 0 && ticks_left_ > 1) return;
  const std::lock_guard lock(mutex_);
  if (waiters_ > 0) changed_.notify_all();
  if (needs_driver()) start_ticking();
}

void Lane::finish_part(Work& work, const Failure* failure) {
  work.finish_part(traffic_, failure);
  remove_part();
}

void Lane::remove_part() {
  const uint64_t before = state_.fetch_sub(one_part);
  invariant(before >= one_part && (before & driven) != 0,
            "a lane's part is finished once, and by its driver");
  if (waiters_ == 0) return;
  const std::lock_guard lock(mutex_);
  changed_.notify_all();
}

// After a failure, buffers go back to their owners only once no link and no peer can touch them.
bool Lane::advance_or_fail(Backoff* backoff) {
  try {
    if (!control_.failure.is_set()) return advance(backoff);
  } catch (const std::exception&) {
    control_.failure.set_local(current_failure());
  }
  links_.stop_reading();
  const Failure cause = control_.failure.cause();
  links_.close();
  clear_progress_request();
  const bool moved = discard(cause);
  if (trace_) trace_->flush();
  return moved;
}

// Arms the links, looks once more, and sleeps in poll. Returns whether anything changed.
bool Lane::sleep(const std::function<bool()>& done, double seconds) {
  try {
    const double began = now();
    asleep_ = true;
    links_.arm([this](LinkId link) { return awaits_message(link); });
    const bool moved = advance_or_fail();
    if (!control_.failure.is_set()) check_stall();
    // A failure rings the doorbell.
    if (!moved && !done()) links_.sleep(std::min(seconds, longest_sleep()));
    asleep_ = false;
    // A job that hangs is likely to be killed, and its trace would be lost.
    if (trace_ && now() - began >= max_sleep_seconds) trace_->flush();
    links_.disarm();
    return moved;
  } catch (const std::exception&) {
    control_.failure.set_local(current_failure());
    return true;
  }
}

void Lane::check_interrupt() {
  if (control_.failure.is_set() || !interrupt_.interrupted()) return;
  control_.failure.set_local({TUTTI_ABORTED, "its interrupt callback ended a wait"});
}

void Lane::progress() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    progress_wakeup_.wait(lock, [&] { return ticks_left_ > 0 || stopping_; });
    progress_wakeup_.wait_for(lock, tick, [&] { return is_woken_ || stopping_; });
    is_woken_ = false;
    const uint64_t state = state_;
    // A driver that leaves work behind starts the ticks again.
    if (state < progress_requested || (state & driven) != 0) {
      --ticks_left_;
    } else if (waiters_ == 0 && try_drive()) {
      lock.unlock();
      progress_drives_ = true;
      drive([&] { return !needs_driver() || waiters_ > 0 || stopping_; }, progress_backoff_);
      progress_drives_ = false;
      stop_driving();
      lock.lock();
    }
  }
}

void Lane::drain() {
  is_draining_ = true;
  wait_until([&] { return is_empty(); }, forever);
}

void Lane::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    progress_wakeup_.notify_one();
  }
  if (asleep_) links_.wake();
  if (thread_.joinable()) thread_.join();
  // Another thread may be on its way out of a wait for a handle.
  while (!try_drive()) sched_yield();
}

void Lane::close() {
  links_.close();
  if (trace_) trace_->flush();
  trace_.reset();
}

}  // namespace tutti
