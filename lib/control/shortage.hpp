// The application's own code may use up the process's descriptors for a moment, and other processes
// of the user may have too many in flight. The service then tries again at each tick.
#pragma once

#include <optional>
#include <utility>

#include "lib/os/descriptor.hpp"

namespace tutti {

class Shortage {
 public:
  // Returns whether to try again: the failure is a shortage, and has lasted less than `timeout`.
  [[nodiscard]] bool should_retry(const SystemFailure& failure, double time, double timeout) {
    if (!since_) since_ = time;
    return failure.is_shortage() && time - *since_ < timeout;
  }
  // An attempt has got through. Returns for how long none did.
  double end(double time) { return time - std::exchange(since_, std::nullopt).value_or(time); }

 private:
  std::optional<double> since_;
};

}  // namespace tutti
