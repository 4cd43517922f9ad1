// Lets a batch's small allreduces travel as one. Which of them fuse depends only on their
// signatures, so all ranks fuse alike.
#pragma once

#include <string>
#include <vector>

#include "lib/engine/operation.hpp"

namespace tutti {

class Coalescer {
 public:
  // The operation that stands for the first of `operations`, and for any that fuse with it.
  const Operation& begin(std::span<const Operation> operations);
  // Once that is done: gives each its result, and returns how many they were.
  size_t end();

 private:
  std::span<const Operation> members_;
  Operation fused_;
  std::string label_;
  std::vector<std::byte> buffer_;
};

}  // namespace tutti
