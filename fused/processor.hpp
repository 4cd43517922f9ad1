// What makes the products of a call, in one kind of memory, and sends them on their way.
#pragma once

#include "fused/channel.hpp"

namespace tutti::fused {

// It keeps its scratch memory from call to call.
class Processor {
 public:
  virtual ~Processor() = default;
  virtual void run(const Problem& problem) = 0;
};

}  // namespace tutti::fused
