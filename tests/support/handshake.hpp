// For tests that make links themselves, and so lack the library's retries.
#pragma once

#include <thread>

#include "lib/os/descriptor.hpp"

namespace tutti::testing {

// TransportLink::join, repeated while the kernel refuses to pass descriptors. That limit is shared
// by all of a user's processes, so a test that runs beside this one may have used it up.
inline bool join_with_retries(TransportLink& link) {
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(5))) {
    try {
      return link.join({});
    } catch (const SystemFailure& failure) {
      if (!failure.in_flight()) throw;
    }
  }
}

}  // namespace tutti::testing
