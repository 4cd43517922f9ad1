// A lane is one kind of a communicator's traffic: its collectives, or its sends and receives. This
// base decides who drives it. One thread at a time does: a caller who waits for something in it, or
// else the lane's progress thread, which gives way as soon as such a caller comes.
//
// Waking a thread costs more than a small call. So the progress thread is not told of small work:
// it looks every millisecond for as long as work is being posted, and parks when none is.
//
// A caller runs its interrupt callback only while it is not the driver. The callback may take long,
// and may wait for another thread that needs the lane.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "lib/control/watchdog.hpp"
#include "lib/engine/links.hpp"
#include "lib/engine/trace.hpp"
#include "lib/engine/work.hpp"
#include "lib/os/backoff.hpp"
#include "lib/os/invariant.hpp"

namespace tutti {

// What a call gets that was posted, or due to start, after the communicator had failed.
Failure failed_earlier(const Failure& cause);

class Lane {
 public:
  Lane(Member& member, Traffic traffic, bool oversubscribed);
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  virtual ~Lane() = default;

  // These may be called on any thread.

  // Comes before any `post` whose caller will not wait at once.
  void start_progress_thread();
  void post(Work& work, size_t parts);
  // Lets posted work advance with no further call.
  void leave_running(const Work& work);
  // Has the progress thread take over now.
  void hurry();
  // Advances as far as it can without waiting. Returns false if another thread is the driver.
  bool poll();
  // A signal handler, or an exit from one, may call in while its thread is waiting as the driver.
  void refuse_if_reentered() const;
  // Returns when the work's parts in this lane are done, or at the deadline.
  void wait(const Work& work, double deadline);

  // In the order of a communicator's end. After `stop`, the caller is the driver for good.
  void drain();
  [[nodiscard]] bool is_empty() const { return state_ < one_part; }
  void stop();
  // A peer that would miss something that was sent to it, if this process ended now.
  std::optional<int> find_undelivered(const std::set<int>& but) {
    return links_.find_undelivered(but);
  }
  void close();

 protected:
  // The rest is the driver's.

  // Does all that needs no waiting, and returns whether anything changed.
  virtual bool advance() = 0;
  // Follows an `advance`, at least once in each nap: looks for lost peers and deadlines.
  virtual void check_stall() = 0;
  [[nodiscard]] virtual bool awaits_message(int peer) const = 0;
  // The communicator has failed and the links are closed: finishes everything.
  virtual void discard(const Failure& cause) = 0;

  // The next posted work, or null.
  Work* take_posted() { return has_posted_ ? pop_posted() : nullptr; }
  void finish_part(Work& work, const Failure* failure);
  // These count a part that belongs to no Work.
  void add_part() { state_ += one_part; }
  void remove_part();

  // A chore is something that a peer needs from this lane although no work of this rank's waits for
  // it. The progress thread drives while there is one. `add_chore` may be called on any thread.
  void add_chore();
  void clear_chores() {
    if ((state_ & has_chores) != 0) state_ &= ~has_chores;
  }

  // A blocking call in an idle lane needs no Work: it takes the wheel, and drives until `done`.
  bool try_drive_if_idle() {
    uint64_t idle = 0;
    return state_.compare_exchange_strong(idle, driven);
  }
  void stop_driving() {
    if (state_.fetch_sub(driven) != driven || waiters_ > 0) [[unlikely]] {
      hand_over();
    }
  }
  // Returns early at the deadline, or when it is time for a caller to ask its interrupt callback.
  template <class Done>
  void drive(const Done& done, Backoff& backoff, double deadline = forever);
  // For a caller who is not the driver.
  void wait_until(const std::function<bool()>& done, double deadline);
  void ask_interrupt();

  Member& member_;
  Links links_;
  Watchdog watchdog_;
  Backoff callers_backoff_;
  std::optional<Trace> trace_;
  std::atomic<bool> is_draining_ = false;  // Destroy waits for all of the lane's work.

 private:
  // The state is these two bits, plus `one_part` for each unfinished part of a posted work.
  static constexpr uint64_t driven = 1;
  static constexpr uint64_t has_chores = 2;
  static constexpr uint64_t one_part = 4;
  // A driver that never has to sleep still looks up from its work this often.
  static constexpr uint32_t turns_between_rests = 8192;

  bool try_drive() { return (state_.fetch_or(driven) & driven) == 0; }
  void hand_over();
  Work* pop_posted();
  bool turn();
  bool rest(const std::function<bool()>& done, double seconds);
  [[nodiscard]] bool needs_driver() const { return state_ >= has_chores; }
  [[nodiscard]] bool is_interrupt_due() const;
  void start_ticking();
  void progress();

  const Traffic traffic_;
  Backoff progress_backoff_;
  // All sequentially consistent: each of two threads writes one of them and then reads another, and
  // one of the two must see the other's write.
  std::atomic<uint64_t> state_ = 0;
  std::atomic<int> waiters_ = 0;  // Callers who found the wheel taken.
  std::atomic<bool> has_posted_ = false;
  std::atomic<bool> asleep_ = false;  // The driver is in poll, or about to be.

  std::atomic<double> interrupt_asked_at_ = 0;
  std::atomic<std::thread::id> waiting_driver_;  // While it is in `drive`.
  uint32_t turns_ = 0;
  bool progress_drives_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;  // A part has finished, or the wheel is free.
  std::condition_variable roused_;
  std::vector<Work*> posted_;
  size_t first_posted_ = 0;
  int ticks_left_ = 0;  // Until the progress thread parks.
  bool hurried_ = false;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> has_thread_ = false;
  std::thread thread_;
};

template <class Done>
void Lane::drive(const Done& done, Backoff& backoff, double deadline) {
  waiting_driver_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  for (backoff.reset(); !done();) {
    bool moved = turn();
    const bool sleeps = !moved && !backoff.pause();
    if (sleeps || (++turns_ % turns_between_rests == 0 && !done())) {
      const bool changed =
          rest(std::cref(done), sleeps ? std::min(max_sleep_seconds, deadline - now()) : 0);
      if (!changed && !progress_drives_ && is_interrupt_due()) break;
      moved |= changed;
    }
    if (moved) backoff.reset();
    if (deadline != forever && now() >= deadline) break;
  }
  waiting_driver_.store({}, std::memory_order_relaxed);
}

}  // namespace tutti
