// A call that may block for any time, such as getaddrinfo, on a thread of its own.
#pragma once

#include <functional>
#include <future>

#include "lib/os/clock.hpp"
#include "lib/os/thread.hpp"

namespace tutti {

// A call whose result is never taken is left to end by itself, so it must own all that it uses.
template <class Result>
class BackgroundCall {
 public:
  // The call's thread runs `then` once the result is there.
  BackgroundCall(
      const char* thread_name, std::function<Result()> call, std::function<void()> then = [] {}) {
    const auto task = std::make_shared<std::packaged_task<Result()>>(std::move(call));
    result_ = task->get_future();
    thread_ = start_thread(thread_name, {}, [task, then = std::move(then)] {
      (*task)();
      then();
    });
  }
  BackgroundCall(const BackgroundCall&) = delete;
  ~BackgroundCall() {
    if (thread_.joinable()) thread_.detach();
  }

  [[nodiscard]] bool ends_within(double seconds) const {
    return result_.wait_for(as_duration(seconds)) == std::future_status::ready;
  }
  // Returns or throws what the call did.
  Result take() {
    thread_.join();
    return result_.get();
  }

 private:
  std::future<Result> result_;
  std::thread thread_;
};

}  // namespace tutti
