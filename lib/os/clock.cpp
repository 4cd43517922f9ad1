#include "lib/os/clock.hpp"

#include "lib/os/descriptor.hpp"
#include "lib/os/thread.hpp"

namespace tutti {

class ClockThread::Thread {
 public:
  Thread() : thread_(start_thread("tutti-clock", {}, [this] { run(); })) {}
  ~Thread() {
    stopping_ = true;
    notifier_.notify();
    thread_.join();
  }

 private:
  void run() {
    for (double last = now(); !stopping_;) {
      notifier_.wait_for(max_sleep_seconds, [&] { return stopping_.load(); });
      const double moment = now();
      measured_ += std::min(moment - last, Stopwatch::longest_gap);
      last = moment;
    }
  }

  Notifier notifier_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

// All holders share one thread, or the time would count several times over.
ClockThread::ClockThread() {
  try {
    thread_ = shared_in_process<Thread>();
  } catch (const Failure&) {
    // With no thread to spare, a timeout comes late, which is better than a failure now.
  }
}

}  // namespace tutti
