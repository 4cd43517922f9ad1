// What makes the products of a call, in one kind of memory, and sends them on their way.
#pragma once

#include "fused/channel.hpp"

namespace tutti::fused {

// It keeps its scratch memory from call to call.
class Processor {
 public:
  virtual ~Processor() = default;
  // Refuses what only this processor can know to be wrong. The call is then never made.
  virtual void admit(const Problem& /*problem*/) {}
  virtual void run(const Problem& problem) = 0;
};

}  // namespace tutti::fused
