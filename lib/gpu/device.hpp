// The way into this layer, which carries out work on CUDA memory. docs/internals/gpu.md explains
// how.
#pragma once

#include "lib/communicator/communicator.hpp"

namespace tutti::device {

// In place of Communicator::post: puts the work on `stream`. It blocks only in a communicator's
// first collective, and only in a process that has one of its ranks.
void submit(Work& work, void* stream, bool has_handle);

// Refuses a buffer that CUDA does not know.
void check_buffer(const void* start);

}  // namespace tutti::device
