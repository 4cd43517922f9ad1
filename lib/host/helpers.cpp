#include "lib/host/helpers.hpp"

#include <sched.h>

#include <ctime>
#include <utility>

#include "lib/os/log.hpp"

namespace tutti {
namespace {

double cpu_seconds_of_thread() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

}  // namespace

void Helpers::run(int wanted, const Job& job) {
  start(wanted);
  std::unique_lock lock(mutex_);
  job_ = &job;
  const int called = std::min(wanted, count_);
  for (int index = 0; index < called; ++index) helpers_[index].is_called = true;
  lock.unlock();
  for (int index = 0; index < called; ++index) helpers_[index].wakeup.notify_one();

  run_timed(0);
  lock.lock();
  for (Helper& helper : helpers_) helper.is_called = false;
  lock.unlock();
  while (working_ > 0) sched_yield();

  if (was_preempted_.exchange(false)) {
    rest_until_ = now() + rest_seconds_;
    rest_seconds_ = std::min(2 * rest_seconds_, longest_rest_seconds);
  } else {
    rest_seconds_ = std::max(rest_seconds_ * 0.75, shortest_rest_seconds);
  }
}

// A call needs no helper, so a process that may start no more threads makes do with those it has.
void Helpers::start(int wanted) {
  while (std::ssize(helpers_) < std::min(wanted, count_)) {
    Helper& helper = helpers_.emplace_back();
    const int number = static_cast<int>(helpers_.size());
    try {
      helper.thread =
          start_thread("tutti-helper", cpus_, [this, &helper, number] { serve(helper, number); });
    } catch (const Failure&) {
      helpers_.pop_back();
      count_ = number - 1;
    }
  }
}

void Helpers::serve(Helper& self, int number) {
  for (std::unique_lock lock(mutex_);; lock.lock()) {
    self.wakeup.wait(lock, [&] { return self.is_called || is_stopping_; });
    if (!std::exchange(self.is_called, false)) return;
    ++working_;
    lock.unlock();
    run_timed(number);
    --working_;
  }
}

// A job never sleeps, so any time in it that is not CPU time has gone to another thread.
void Helpers::run_timed(int number) {
  constexpr double negligible_seconds = 50e-6;
  const double cpu_before = cpu_seconds_of_thread();
  const double began = now();
  (*job_)(number);
  const double took = now() - began;
  const double lost = took - (cpu_seconds_of_thread() - cpu_before);
  if (lost > std::max(negligible_seconds, took / 4)) was_preempted_ = true;
}

void Helpers::stop() {
  std::unique_lock lock(mutex_);
  is_stopping_ = true;
  lock.unlock();
  for (Helper& helper : helpers_) {
    helper.wakeup.notify_one();
    helper.thread.join();
  }
  helpers_.clear();
  count_ = 0;
}

}  // namespace tutti
