// The library's own threads, and the two ways in which a thread sleeps.
#pragma once

#include <poll.h>

#include <condition_variable>
#include <functional>
#include <mutex>
#include <span>
#include <thread>

#include "lib/os/clock.hpp"

namespace tutti {

// The thread takes none of the process's signals. With no `cpus`, it runs where its creator may.
std::thread start_thread(const char* name, std::span<const int> cpus, std::function<void()> body);

// Sleeps until an entry fires, a signal comes, or `seconds` have passed.
void poll_for(std::span<pollfd> entries, double seconds);

// Lets threads sleep until a condition holds. Whoever changes the condition then calls `notify`.
class Notifier {
 public:
  void notify() {
    const std::lock_guard lock(mutex_);
    changed_.notify_all();
  }
  // Returns false if `seconds` pass first.
  bool wait_for(double seconds, const std::function<bool()>& condition) {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, as_duration(seconds), condition);
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace tutti
