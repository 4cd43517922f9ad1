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
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "tests/cuda/stand_in/stand_in.hpp"

namespace tutti::stand_in {
struct Capture;
}

// The handles of <cuda.h> point to these.

struct CUctx_st {
  int device = 0;
  std::atomic<CUresult> sticky_error = CUDA_SUCCESS;
  std::array<std::atomic<bool>, tutti::stand_in::devices> peer_access{};
  CUstream legacy = nullptr;
};

struct CUstream_st {
  CUcontext context = nullptr;
  unsigned long long id = 0;
  bool blocking = false;  // A blocking stream and the legacy stream wait for each other.
  std::atomic<bool> destroyed = false;
  std::shared_ptr<tutti::stand_in::Capture> capture;
  std::vector<CUgraphNode> tips;  // What the next captured node will depend on.

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> queue;
  uint64_t enqueued = 0;
  uint64_t done = 0;
  bool has_thread = false;
};

struct CUmemPoolHandle_st {
  int device = 0;
  std::array<std::atomic<bool>, tutti::stand_in::devices> access{};
};

namespace tutti::stand_in {

inline constexpr size_t page_bytes = 4096;

// stand_in.hpp describes these.
struct Modes {
  bool waits = false;
  bool lost_writes = false;
  bool wrong_reads = false;
  bool no_peer_access = false;
  bool old_driver = false;
  bool late_host_nodes = false;
  bool unordered_rdma = false;
};
const Modes& modes();

// Follows a device allocation's bytes in the file that its owner and its importers share.
struct Header {
  std::array<std::atomic<pid_t>, 64> importers;
  std::atomic<size_t> bytes_read;
};

struct Allocation {
  enum class Kind : uint8_t { allocated, pooled, opened, pinned, registered };

  Allocation() = default;
  Allocation(const Allocation&) = delete;
  ~Allocation();
  [[nodiscard]] bool is_host() const { return kind >= Kind::pinned; }
  [[nodiscard]] bool holds(CUdeviceptr address, size_t count) const {
    return address - start < size && count <= size - (address - start);
  }
  [[nodiscard]] bool offers(CUdeviceptr address, size_t count) const {
    return holds(address, count) && usable.load(std::memory_order_relaxed);
  }

  Kind kind = Kind::allocated;
  CUdeviceptr start = 0;
  size_t size = 0;
  std::byte* bytes = nullptr;
  Header unshared_header{};
  Header* header = &unshared_header;
  CUmemoryPool pool = nullptr;
  int file = -1;
  uint64_t inode = 0;
  CUcontext context = nullptr;
  int device = 0;  // The device that holds the memory.
  int opens = 1;
  // False once it is freed, and for pooled memory until its stream has reached the allocation.
  std::atomic<bool> usable = true;
  std::atomic<bool> free_is_queued = false;
};

struct DriverState {
  std::atomic<pid_t> initialized_in = 0;
  std::array<CUctx_st, devices> contexts;
  std::mutex mutex;
  std::vector<CUstream> streams;
  std::deque<CUmemPoolHandle_st> pools;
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
inline void check_sticky_error(const CUctx_st& context) {
  const CUresult error = context.sticky_error;
  require(error == CUDA_SUCCESS, error);
}
[[noreturn]] void undefined_behaviour(std::string_view what);
// A new seed for each order that CUDA leaves open.
uint32_t next_seed();

// Every function of the driver goes through this.
CUresult call(std::string_view function, const std::function<void()>& body);
// The thread's context. Throws if it has none, or if the context has a sticky error.
CUctx_st& current();
CUcontext current_or_null();
// Runs a function of the program's, which must not call CUDA.
void run_callback(CUhostFn function, void* argument);

// Does a context's work on this thread, unless the context has a sticky error.
void run_on(CUctx_st& context, const std::function<void()>& work);
// The context whose work this thread is doing.
CUctx_st& running_context();
std::function<void()> host_work(CUhostFn function, void* argument);

CUstream_st& stream_for(CUstream handle);
// Also requires that the stream belongs to the current context.
CUstream_st& current_stream(CUstream handle);
CUstream make_stream(CUcontext context, bool blocking);
// Queues a task that runs even after a sticky error. The stream must not be in a capture.
void push(CUstream_st& stream, std::function<void()> task);
// Queues the work, or adds it to the stream's capture.
void submit(CUstream handle, std::function<void()> work);
void synchronize(CUctx_st& context);
// Synchronizes in the mode `waits`. The caller must hold no lock.
void may_wait_for(CUctx_st& context);

bool is_capturing(CUstream_st& stream);
// If the stream is being captured, moves the work into a node and returns true.
bool capture_work(CUstream_st& stream, std::function<void()>& work);
// For a call that no capture of this stream, or in this context, survives.
void refuse_capture(CUstream_st& stream);
void refuse_capture(const CUctx_st& context);
// For a call that is "potentially unsafe": it ends the captures that the capture modes protect.
void unsafe_call();

// Four functions of the driver, with the signatures that they had before CUDA 12.3.
CUresult get_capture_info(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                          CUgraph* graph, const CUgraphNode** tips, size_t* count);
CUresult update_capture_dependencies(CUstream handle, CUgraphNode* nodes, size_t count,
                                     unsigned flags);
CUresult add_dependencies(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to,
                          size_t count);
CUresult remove_dependencies(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to,
                             size_t count);

std::shared_ptr<Allocation> allocation_at(CUdeviceptr address);
// Checks access as `translate` does, and returns the allocation.
std::shared_ptr<Allocation> accessible_allocation(CUdeviceptr address, size_t bytes);

}  // namespace tutti::stand_in
