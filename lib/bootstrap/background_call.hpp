// Makes a call that may block for any time, such as getaddrinfo, without losing the deadline.
#pragma once

#include <future>
#include <optional>

#include "lib/bootstrap/init_deadline.hpp"

namespace tutti {

// Returns nothing if patience runs out. The call is then left to end by itself, so it must own all
// that it uses.
template <class Function>
auto run_aside(Function call, InitDeadline& deadline) -> std::optional<decltype(call())> {
  const auto task = std::make_shared<std::packaged_task<decltype(call())()>>(std::move(call));
  auto result = task->get_future();
  std::thread thread = start_thread("tutti-init", {}, [task] { (*task)(); });
  const auto release = [](std::thread* late) { late->joinable() ? late->detach() : void(); };
  const std::unique_ptr<std::thread, decltype(release)> guard(&thread);
  while (result.wait_for(as_duration(max_sleep_seconds)) != std::future_status::ready) {
    deadline.heed_interrupt();
    if (deadline.exhausted()) return std::nullopt;
  }
  thread.join();
  return result.get();
}

}  // namespace tutti
