// Merges a batch's small allreduces into one. Which of them merge depends only on their Calls, so
// all ranks merge alike.
#pragma once

#include <string>

#include "lib/engine/operation.hpp"

namespace tutti {

class Coalescer {
 public:
  // The operation that stands for the first of `operations`, and for any that merge with it.
  const Operation& begin(std::span<const Operation> operations);
  // Call this when that operation is done. It copies out the results, and returns how many there
  // are.
  size_t end();

 private:
  std::span<const Operation> parts_;
  Operation merged_;
  std::string label_;
  std::vector<std::byte> buffer_;
};

}  // namespace tutti
