// Makes a call that may block for any time, such as getaddrinfo, without losing init's deadline.
#pragma once

#include <future>

#include "lib/bootstrap/init_deadline.hpp"

namespace tutti {

// A call whose result is never taken is left to end by itself, so it must own all that it uses.
template <class Result>
class BackgroundCall {
 public:
  explicit BackgroundCall(std::function<Result()> call) {
    const auto task = std::make_shared<std::packaged_task<Result()>>(std::move(call));
    result_ = task->get_future();
    thread_ = start_thread("tutti-init", {}, [task] { (*task)(); });
  }
  BackgroundCall(const BackgroundCall&) = delete;
  ~BackgroundCall() {
    if (thread_.joinable()) thread_.detach();
  }

  [[nodiscard]] bool ends_within(double seconds) const {
    return result_.wait_for(as_duration(seconds)) == std::future_status::ready;
  }
  Result take() {
    thread_.join();
    return result_.get();
  }

 private:
  std::future<Result> result_;
  std::thread thread_;
};

auto call_in_background(auto function, std::string_view awaited, InitDeadline& deadline) {
  BackgroundCall<decltype(function())> call(std::move(function));
  while (!call.ends_within(max_sleep_seconds)) {
    deadline.wait({}, 0);
    if (deadline.expired()) throw deadline.timeout(awaited);
  }
  return call.take();
}

}  // namespace tutti
