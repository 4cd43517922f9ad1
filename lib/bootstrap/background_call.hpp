// Makes a call that may block for any time, such as getaddrinfo, without losing init's deadline.
#pragma once

#include <future>

#include "lib/bootstrap/init_deadline.hpp"

namespace tutti {

// At the deadline, or an interrupt, the call is left to end by itself, so it must own all that it
// uses.
auto call_in_background(auto call, std::string_view awaited, InitDeadline& deadline) {
  const auto task = std::make_shared<std::packaged_task<decltype(call())()>>(std::move(call));
  auto result = task->get_future();
  std::thread thread = start_thread("tutti-init", {}, [task] { (*task)(); });
  const auto release = [](std::thread* late) { late->joinable() ? late->detach() : void(); };
  const std::unique_ptr<std::thread, decltype(release)> guard(&thread);
  while (result.wait_for(as_duration(max_sleep_seconds)) != std::future_status::ready) {
    deadline.wait({}, 0);
    if (deadline.expired()) throw deadline.timeout(awaited);
  }
  thread.join();
  return result.get();
}

}  // namespace tutti
