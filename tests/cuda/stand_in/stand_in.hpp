// A libcuda.so.1 for machines with no GPU. Streams, a graph's branches and a kernel's blocks are
// threads, and tutti's kernels run from their own source. A device address faults if host code
// follows it.
//
// It has the part of the driver API that tutti and its tests use. It gives the driver's errors, and
// ends the process where CUDA leaves the behaviour undefined. It cannot show the GPU's memory
// order, its speed, or how processes take turns on it.
//
// Programs use it through <cuda.h>. This header is for tests that make it misbehave, and for other
// stand-ins that do work on its streams.
//
// The environment variable STAND_IN_MODES lists, with commas, ways in which a real machine may be
// awkward. A process reads it at cuInit or at its first cuGetProcAddress.
//
//   waits            Allocating, pinning, opening and closing memory, and enabling peer access,
//   wait
//                    for the current context. Pinned allocations wait for all contexts, and
//                    cuMemPoolSetAccess waits for both devices.
//   lost_writes      A kernel's stores to another device's memory vanish.
//   wrong_reads      A kernel's loads from another device's memory give all ones.
//   no_peer_access   The driver refuses to map another device's memory.
//   old_driver       cuGetProcAddress is that of CUDA 12.2, so it lacks cuFuncLoad.
//   late_host_nodes  Host functions run 20 ms late.
//   unordered_rdma   A running kernel is not promised to see a NIC's writes.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <functional>

namespace tutti::stand_in {

inline constexpr int devices = 4;
// A block of tutti's kernels starts only when one of these places is free in its context.
inline constexpr int multiprocessors = 12;
inline constexpr int blocks_per_multiprocessor = 2;

#pragma GCC visibility push(default)

// Runs `work` in its turn on the stream. Under capture, it runs in every launch of the graph.
CUresult enqueue(CUstream stream, std::function<void()> work);
// For enqueued work: the host address of the bytes at a device address. If the stream's device
// cannot access them all, the work ends with the sticky error CUDA_ERROR_ILLEGAL_ADDRESS.
std::byte* translate(CUdeviceptr address, size_t bytes);

#pragma GCC visibility pop

}  // namespace tutti::stand_in

// Tests that also run on the real driver look these up by name. The counts leave out the kernels of
// the fused call.
extern "C" {
// After `successes` more calls, the function of this name gives `error` once.
[[gnu::visibility("default")]] void stand_in_fail(const char* function, int successes,
                                                  CUresult error);
// The number of memory ranges that this process has allocated, pinned or opened through CUDA.
[[gnu::visibility("default")]] size_t stand_in_allocations();
// How many bytes the kernels of all processes have read from this allocation with load<Pack>.
[[gnu::visibility("default")]] size_t stand_in_bytes_read(CUdeviceptr allocation);
// How many bytes this process's kernels have loaded from or stored to host memory as plain Packs.
[[gnu::visibility("default")]] size_t stand_in_bytes_moved_on_host();
// How many kernel launches have begun to run in this process.
[[gnu::visibility("default")]] size_t stand_in_launches();
// How many of those have paused more than 200 times in one block, over all its waits.
[[gnu::visibility("default")]] size_t stand_in_long_spins();
// The most blocks that this process has had resident at once on the device with this ordinal.
[[gnu::visibility("default")]] size_t stand_in_peak_resident_blocks(int device);
}
