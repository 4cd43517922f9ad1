// Reads a kernel's program back from its bytes, so that the checker runs what the kernel is given.
#pragma once

#include "tests/algorithms/checker.hpp"

namespace tutti::checker {

// The job whose plans are the lowered ones. Throws if a program is not well formed, or does not fit
// the memory that a rank has for it.
Job lowered(const Job& job);

// What lib/gpu/memory.cpp sets aside for the program of an order.
constexpr size_t order_room_bytes(size_t ranks) { return 4096 + 512 * ranks; }

}  // namespace tutti::checker
