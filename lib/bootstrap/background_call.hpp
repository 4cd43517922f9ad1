// Makes a call that may block for any time, such as getaddrinfo, without losing init's deadline.
#pragma once

#include "lib/bootstrap/init_deadline.hpp"
#include "lib/os/background_call.hpp"

namespace tutti {

// At the deadline, or an interrupt, the call is left to end by itself.
auto call_in_background(auto function, std::string_view awaited, InitDeadline& deadline) {
  BackgroundCall<decltype(function())> call("tutti-init", std::move(function));
  while (!call.ends_within(max_sleep_seconds)) {
    deadline.wait({}, 0);
    if (deadline.expired()) throw deadline.timeout(awaited);
  }
  return call.take();
}

}  // namespace tutti
