// The way into this layer, which carries out work on CUDA memory. docs/internals/gpu.md explains
// how.
#pragma once

#include "lib/communicator/communicator.hpp"

namespace tutti::device {

// Goes into Call::detail, so that a call on device memory differs from the same one on the host's.
inline constexpr uint64_t mark = 0x63756461;

// In place of Communicator::post: puts the work on `stream`, sends first and receives last. It
// blocks only in a communicator's first collective.
void submit(Work& work, void* stream, bool has_handle);

// Refuses a buffer that CUDA does not know.
void check_buffer(const void* start);

}  // namespace tutti::device
