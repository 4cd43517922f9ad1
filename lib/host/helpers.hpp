// The threads that help a waiting caller with a large call. They start at their first job, and
// sleep between jobs.
//
// A helper that has to share its CPU makes a call slower than none, since the call cannot end while
// the helper is preempted. So after a job in which any of its threads lost its CPU, helpers rest
// for a period, which doubles for as long as it keeps happening.
#pragma once

#include <deque>

#include "lib/os/thread.hpp"

namespace tutti {

// One thread at a time may call its methods.
class Helpers {
 public:
  // The number is 0 for the caller, and counts the helpers from 1. A job must not throw.
  using Job = std::function<void(int thread)>;

  // At most `count` helpers run, on `cpus`.
  Helpers(int count, std::vector<int> cpus) : count_(count), cpus_(std::move(cpus)) {}
  Helpers(const Helpers&) = delete;
  Helpers& operator=(const Helpers&) = delete;
  ~Helpers() { stop(); }

  [[nodiscard]] bool are_available() const { return count_ > 0 && now() >= rest_until_; }
  // Runs the job on this thread, and on those of `wanted` helpers that wake before this thread is
  // done with it. Returns when all have left it.
  void run(int wanted, const Job& job);
  void stop();

 private:
  struct Helper {
    std::condition_variable wakeup;
    bool is_called = false;
    std::thread thread;
  };

  static constexpr double shortest_rest_seconds = 0.01;
  static constexpr double longest_rest_seconds = 2;

  void start(int wanted);
  void serve(Helper& self, int number);
  void run_timed(int number);

  int count_;
  const std::vector<int> cpus_;
  double rest_until_ = 0;
  double rest_seconds_ = shortest_rest_seconds;

  std::mutex mutex_;
  std::deque<Helper> helpers_;
  const Job* job_ = nullptr;
  bool is_stopping_ = false;
  std::atomic<int> working_ = 0;
  std::atomic<bool> was_preempted_ = false;
};

}  // namespace tutti
