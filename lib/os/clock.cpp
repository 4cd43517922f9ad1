#include "lib/os/clock.hpp"

#include <condition_variable>
#include <mutex>
#include <optional>

#include "lib/os/descriptor.hpp"
#include "lib/os/thread.hpp"

namespace tutti {

class ClockThread::Thread {
 public:
  Thread() : thread_(start_thread("tutti-clock", {}, [this] { run(); })) {}
  Thread(const Thread&) = delete;
  ~Thread() {
    std::unique_lock lock(mutex_);
    stopping_ = true;
    lock.unlock();
    roused_.notify_one();
    thread_.join();
  }

 private:
  void run() {
    std::unique_lock lock(mutex_);
    for (double last = now(); !stopping_;) {
      roused_.wait_for(lock, as_duration(max_sleep_seconds));
      const double moment = now();
      measured_ += std::min(moment - last, Stopwatch::longest_gap);
      last = moment;
    }
  }

  std::mutex mutex_;
  std::condition_variable roused_;
  bool stopping_ = false;
  std::thread thread_;
};

// All keepers share one thread, or the time would count several times over.
ClockThread::ClockThread() {
  struct Shared {
    std::mutex mutex;
    std::weak_ptr<Thread> thread;
  };
  auto& shared = per_process<Shared>();
  const std::lock_guard lock(shared.mutex);
  thread_ = shared.thread.lock();
  try {
    if (!thread_) shared.thread = thread_ = std::make_shared<Thread>();
  } catch (const Failure&) {
    // With no thread to spare, a timeout comes late, which is better than a failure now.
  }
}

bool ask_callback(int (*callback)(void*), void* context) {
  thread_local bool has_blocked = false;
  std::optional<ClockThread> keeper;
  if (has_blocked) keeper.emplace();
  const double began = now();
  const int answer = callback(context);
  has_blocked |= now() - began > Stopwatch::longest_gap;
  return answer != 0;
}

}  // namespace tutti
