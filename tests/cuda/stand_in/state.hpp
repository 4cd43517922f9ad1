// What the parts of the stand-in share: contexts, their streams, and allocations of memory.
#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "tests/cuda/stand_in/stand_in.hpp"

// The handles of <cuda.h> point to these.

struct CUctx_st {
  int device = 0;
  std::atomic<CUresult> sticky_error = CUDA_SUCCESS;
  std::array<std::atomic<bool>, tutti::stand_in::devices> peer_access{};
  std::atomic<bool> shares_device = false;  // Set once another process is seen to use the device.
  CUstream legacy = nullptr;
};

struct CUstream_st {
  CUcontext context = nullptr;
  unsigned long long id = 0;
  bool blocking = false;  // A blocking stream and the legacy stream wait for each other.
  std::atomic<bool> capturing = false;
  std::atomic<bool> destroyed = false;

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> queue;
  uint64_t enqueued = 0;
  uint64_t done = 0;
  bool has_thread = false;
};

namespace tutti::stand_in {

// Precedes a device allocation's bytes in the file that its owner and its importers share.
struct Header {
  std::array<std::atomic<pid_t>, 64> importers;
  std::atomic<size_t> bytes_read_by_peers;
};

struct Allocation {
  enum class Kind : uint8_t { allocated, opened, pinned, registered };

  Allocation() = default;
  Allocation(const Allocation&) = delete;
  ~Allocation();
  [[nodiscard]] bool is_host() const { return kind >= Kind::pinned; }

  Kind kind = Kind::allocated;
  CUdeviceptr start = 0;
  size_t size = 0;
  std::byte* bytes = nullptr;
  Header* header = nullptr;
  int file = -1;
  uint64_t inode = 0;
  CUcontext context = nullptr;
  int device = 0;  // The device that holds the memory.
  int opens = 1;
  std::atomic<bool> freed = false;
};

struct DriverState {
  std::atomic<pid_t> initialized_in = 0;
  std::array<CUctx_st, devices> contexts;
  std::mutex mutex;
  std::vector<CUstream> streams;
  std::map<CUdeviceptr, std::shared_ptr<Allocation>> allocations;
};
DriverState& state();

// Ends a call with this result. In work on a stream, it becomes the context's sticky error.
struct DriverError {
  CUresult result;
};
inline void require(bool condition, CUresult otherwise) {
  if (!condition) throw DriverError{otherwise};
}
[[noreturn]] void undefined_behaviour(std::string_view what);

// Every function of the driver goes through this.
CUresult call(std::string_view function, const std::function<void()>& body);
// The thread's context. Throws if it has none, or if the context has a sticky error.
CUctx_st& current();
CUcontext current_or_null();
// The stream whose work this thread is doing.
CUstream_st& running_stream();

CUstream_st& stream_for(CUstream handle);
CUstream make_stream(CUcontext context, bool blocking);
void submit(CUstream handle, std::function<void()> work);
void synchronize(CUctx_st& context);
// Yields the CPU, for longer as `pauses` grows. Throws the context's sticky error, if any.
void pause_work(uint64_t pauses);

std::shared_ptr<Allocation> allocation_at(CUdeviceptr address);
// Checks access as `translate` does, and returns the allocation.
std::shared_ptr<Allocation> accessible_allocation(CUdeviceptr address, size_t bytes);

}  // namespace tutti::stand_in
