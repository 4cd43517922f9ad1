// A lane is one kind of a communicator's traffic: its collectives, its sends and receives, or
// its work on a GPU. This
// base class decides who *drives* the lane, that is, who polls its links. One thread at a time
// does: a caller that waits for something in the lane, or else the lane's progress thread, which
// gives way as soon as such a caller comes.
//
// Waking a thread costs more than a small call. So the progress thread is not told of small work:
// it looks every millisecond for as long as work is being posted, and parks when none is.
//
// A caller runs its interrupt callback only while it is not the driver. The callback may take long,
// and may wait for another thread that needs the lane.
#pragma once

#include "lib/engine/links.hpp"
#include "lib/engine/trace.hpp"
#include "lib/engine/work.hpp"
#include "lib/membership/control_plane.hpp"

#include "lib/os/invariant.hpp"

namespace tutti {

// What a call gets that was posted, or due to start, after the communicator had failed.
Failure failed_earlier(const Failure& cause);

class Lane {
 public:
  Lane(ControlPlane& control, Traffic traffic);
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  virtual ~Lane() = default;

  // Any thread may call these.

  // Call this before any `post` whose caller will not wait at once.
  void start_progress_thread();
  void post(Work& work, size_t parts);
  // Lets posted work advance with no further call.
  void start_in_background(const Work& work);

  // Has the lane looked at now, whether its driver sleeps or it has none.
  void wake_progress_thread();
  // Gives the lane a driver within a millisecond, which costs the caller less.
  void start_soon();
  // Advances as far as it can without waiting. Returns false if another thread is the driver.
  bool poll();
  // A signal handler, or an exit from one, may call in while its thread is waiting as the driver.
  void refuse_if_reentered() const;
  // Returns when the work's parts in this lane are done, or at the deadline.
  void wait(const Work& work, double deadline);

  // Destroy calls these, in this order. After `stop`, the caller is the driver for good.
  void drain();
  [[nodiscard]] bool is_empty() const { return state_ < one_part; }
  void stop();
  // A peer that would miss something that was sent to it, if this process ended now.
  std::optional<int> find_undelivered(const std::set<int>& but) {
    return links_.find_undelivered(but);
  }
  void close();

 protected:
  // Only the driver calls the rest.

  // Does all that needs no waiting, and returns whether anything changed. For `backoff`, see
  // Executor::advance.
  virtual bool advance(Backoff* backoff) = 0;
  // Follows an `advance`, before each sleep. It looks for lost peers and timeouts.
  virtual void check_stall() = 0;
  [[nodiscard]] virtual bool awaits_message(LinkId link) const = 0;
  // The communicator has failed and the links are closed: finishes all that no kernel still uses.
  // Returns false if it is time to wait for one.
  virtual bool discard(const Failure& cause) = 0;
  // For a lane that has to poll something that cannot wake it.
  [[nodiscard]] virtual double longest_sleep() const { return max_sleep_seconds; }

  // The next posted work, or null.
  Work* take_posted() { return has_posted_ ? pop_posted() : nullptr; }
  void finish_part(Work& work, const Failure* failure);
  // These count a part that does not come through `post`. Any thread may add one.
  void add_part() { state_ += one_part; }
  void remove_part();

  // For something that a peer needs from this lane although no work of this rank's waits for it.
  // The progress thread drives while the request stands. Any thread may call `request_progress`.
  void request_progress();
  void clear_progress_request() {
    if ((state_ & progress_requested) != 0) state_ &= ~progress_requested;
  }

  [[nodiscard]] bool is_idle() const { return state_ == 0; }
  // A call in an idle lane skips the queue: its caller becomes the driver at once, and adds
  // `parts`.
  bool try_drive_if_idle(uint64_t parts = 0) {
    uint64_t idle = 0;
    return state_.compare_exchange_strong(idle, driven + parts * one_part);
  }
  bool advance_or_fail(Backoff* backoff = nullptr);
  void stop_driving() {
    if (state_.fetch_sub(driven) != driven || waiters_ > 0) [[unlikely]] {
      wake_next_driver();
    }
  }
  // Returns early at the deadline, or when it is time for a caller to ask its interrupt callback.
  template <class Done>
  void drive(const Done& done, Backoff& backoff, double deadline = forever);
  // For a caller that is not the driver.
  template <class Done>
  void wait_until(const Done& done, double deadline);
  void check_interrupt();

  // Work up to this size is begun by its poster, and so is on its way while the poster computes.
  static constexpr size_t small_work_bytes = 64 << 10;

  ControlPlane& control_;
  Links links_;

  Backoff callers_backoff_;
  std::optional<Trace> trace_;
  std::atomic<bool> is_draining_ = false;  // Destroy waits for all of the lane's work.

 private:
  // The state is these two bits, plus `one_part` for each unfinished part of a posted work.
  static constexpr uint64_t driven = 1;
  static constexpr uint64_t progress_requested = 2;
  static constexpr uint64_t one_part = 4;
  // A driver that never has to sleep still checks for stalls this often.
  static constexpr uint32_t turns_between_checks = 8192;

  bool try_drive() { return (state_.fetch_or(driven) & driven) == 0; }
  void wake_next_driver();
  void wait_for_driver(const std::function<bool()>& done, double deadline);
  Work* pop_posted();
  bool sleep(const std::function<bool()>& done, double seconds);
  [[nodiscard]] bool needs_driver() const { return state_ >= progress_requested; }
  [[nodiscard]] bool is_interrupt_due() const {
    return !control_.failure.is_set() && interrupt_.is_interrupt_due();
  }
  void start_ticking();
  void progress();

  const Traffic traffic_;
  Backoff progress_backoff_;
  // All sequentially consistent: each of two threads writes one of them and then reads another, and
  // one of the two must see the other's write.
  std::atomic<uint64_t> state_ = 0;
  std::atomic<int> waiters_ = 0;  // Callers that found another thread driving.
  std::atomic<bool> has_posted_ = false;
  std::atomic<bool> asleep_ = false;  // The driver is in poll, or about to be.

  Deadline interrupt_;                           // It has no timeout, since each call has its own.
  std::atomic<std::thread::id> waiting_driver_;  // The thread that is in `drive`.
  uint32_t turns_ = 0;
  bool progress_drives_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;  // A part has finished, or the lane has no driver.
  std::condition_variable progress_wakeup_;
  std::vector<Work*> posted_;
  size_t first_posted_ = 0;
  std::atomic<int> ticks_left_ = 0;  // Until the progress thread parks. Written under the mutex.
  bool is_woken_ = false;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> has_thread_ = false;
  std::thread thread_;
};

template <class Done>
void Lane::drive(const Done& done, Backoff& backoff, double deadline) {
  waiting_driver_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  backoff.reset();
  for (bool moved = true; !done();) {
    const bool may_linger = moved && !progress_drives_ &&
                            (deadline == forever || deadline > now() + longest_advance_seconds);
    moved = advance_or_fail(may_linger ? &backoff : nullptr);
    const bool sleeps = !moved && !backoff.pause();
    if (sleeps || (++turns_ % turns_between_checks == 0 && !done())) {
      const bool changed =
          sleep(std::cref(done), sleeps ? std::min(max_sleep_seconds, deadline - now()) : 0);
      if (!changed && !progress_drives_ && is_interrupt_due()) break;
      moved |= changed;
    }
    if (moved) backoff.reset();
    if (deadline != forever && now() >= deadline) break;
  }
  waiting_driver_.store({}, std::memory_order_relaxed);
}

template <class Done>
void Lane::wait_until(const Done& done, double deadline) {
  while (!done()) {
    if (try_drive()) {
      drive(done, callers_backoff_, deadline);
      stop_driving();
    } else if (now() < deadline) {
      wait_for_driver(std::cref(done), deadline);
    }
    if (done()) return;
    check_interrupt();
    if (now() >= deadline) return;
  }
}

}  // namespace tutti
