// A libcuda.so.1 for machines with no GPU. Streams are threads, and tutti's kernel runs from its
// own source. A device address faults if host code follows it.
//
// It has the part of the driver API that tutti and its tests use. It gives the driver's errors, and
// ends the process where CUDA leaves the behaviour undefined. It cannot show the GPU's memory
// order, its scheduling or its speed.
//
// Programs use it through <cuda.h>. This header is for tests that make it misbehave, and for other
// stand-ins that do work on its streams.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <functional>

namespace tutti::stand_in {

inline constexpr int devices = 4;

#pragma GCC visibility push(default)

// Runs `work` on the stream's thread, in its turn.
CUresult enqueue(CUstream stream, std::function<void()> work);
// For enqueued work: the host address of the bytes at a device address. If the stream's device
// cannot access them all, the work ends with the sticky error CUDA_ERROR_ILLEGAL_ADDRESS.
std::byte* translate(CUdeviceptr address, size_t bytes);

#pragma GCC visibility pop

}  // namespace tutti::stand_in

// Tests that also run on the real driver look these up by name.
extern "C" {
// After `successes` more calls, the function of this name gives `error` once.
[[gnu::visibility("default")]] void stand_in_fail(const char* function, int successes,
                                                  CUresult error);
// The number of memory ranges that this process has allocated, pinned or opened through CUDA.
[[gnu::visibility("default")]] size_t stand_in_blocks();
// How many bytes of the allocation at this address the kernels of other contexts have read.
[[gnu::visibility("default")]] size_t stand_in_bytes_read_by_peers(CUdeviceptr address);
}
