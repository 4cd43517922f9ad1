// All that tutti asks of CUDA. The module cuda_ipc implements it, so libtutti needs neither the
// toolkit nor the driver. A CUDA error is thrown as a Failure with its text.
//
// "May wait" marks the calls that may wait for all the work on the device, and so for a kernel that
// itself waits for a peer.
#pragma once

#include <tutti/transport.hpp>

#include <array>
#include <optional>

#include "transports/cuda_ipc/launch.hpp"

namespace tutti::cuda {

// A cudaStream_t, or one of the special streams.
using Stream = void*;
using IpcHandle = std::array<char, 64>;

struct Identity {
  int ordinal = 0;  // May differ between processes, unlike the UUID.
  std::array<char, 16> uuid{};
  int resident_blocks = 0;  // How many blocks of tutti's kernels the device runs at once.
  // Whether a NIC can reach its memory through dma-buf, and a running kernel sees those writes.
  bool suits_gpudirect = false;
};

struct StreamInfo {
  uint64_t id = 0;       // CUDA never reuses an id. Under capture this is only the handle.
  uint64_t capture = 0;  // Differs for each capture, and is 0 outside one.
  bool is_legacy = false;
  bool is_blocking = false;  // It waits for the legacy stream, and the reverse.
};

// Marks the end of a communicator's latest collective.
class Event {
 public:
  virtual ~Event() = default;
  virtual void record(Stream stream) = 0;
  virtual void block(Stream stream) = 0;
  virtual bool has_passed() = 0;
};

// A graph, for as long as it is being captured. The streams must belong to its capture.
class Capture {
 public:
  virtual ~Capture() = default;
  // These surround a collective. It then runs after the graph's previous one. A replay's first runs
  // after the event, and its last one records it.
  virtual void begin_collective(Stream stream, Event& event) = 0;
  virtual void end_collective(Stream stream, Event& event) = 0;
  // Follows a launch of sends and receives. A replay records the event after all those.
  virtual void end_transfers(Stream stream, Event& event) = 0;
  // Each replay runs `function`, on a thread of CUDA's, some time before the stream's next work.
  virtual void notify_before(Stream stream, void (*function)(void*), void* context) = 0;
};

// One device, in its primary context. Any thread may call; its current device is not changed.
class Gpu {
 public:
  virtual ~Gpu() = default;

  [[nodiscard]] virtual const Identity& identity() const = 0;
  // Refuses a stream of another context.
  virtual StreamInfo inspect(Stream stream) = 0;
  // Throws the context's sticky error, if it has one.
  virtual void check() = 0;

  // Memory that other processes and NICs can map. Both may wait, and no `free` throws.
  virtual Address allocate_shared(size_t bytes) = 0;
  virtual void free_shared(Address memory) = 0;
  // Memory for this process alone. Neither waits.
  virtual Address allocate(size_t bytes) = 0;
  virtual void free(Address memory) = 0;
  // The host and all devices know pinned memory by the same address. Both may wait.
  virtual void* allocate_pinned(size_t bytes) = 0;
  virtual void free_pinned(void* memory) = 0;
  // Fills the memory with zeros, except that both halves of the word at `stamp` get `value`.
  virtual void initialize(Address memory, size_t bytes, Address stamp, uint32_t value) = 0;

  // These two take the start of a shared allocation. The caller owns the descriptor.
  virtual IpcHandle export_memory(Address start) = 0;
  virtual int export_dma_buf(Address start, size_t bytes) = 0;
  // Maps what another process has exported. Both may wait, and `close` never throws.
  virtual Address open(const IpcHandle& handle) = 0;
  virtual void close(Address start) = 0;
  // Lets this device's kernels use all that `owner.allocate` gives. It may wait.
  virtual void reach(Gpu& owner) = 0;
  // Returns when the probe has run.
  virtual void probe(const ProbeLaunch& launch) = 0;

  // These enqueue work on the stream. `word` must lie in pinned memory.
  virtual void launch(Stream stream, const Launch& launch, uint32_t blocks) = 0;
  virtual void launch(Stream stream, const TransferLaunch& launch, uint32_t blocks) = 0;
  virtual void copy(Stream stream, Address to, Address from, size_t bytes) = 0;
  virtual void set(Stream stream, Address word) = 0;
  virtual void wait_until_set(Stream stream, Address word) = 0;
  virtual void synchronize(Stream stream) = 0;

  virtual std::unique_ptr<Event> make_event() = 0;
  // `kept` is dropped, on a thread that must not call CUDA, once the graph can run no more.
  virtual std::unique_ptr<Capture> join_capture(Stream stream, std::shared_ptr<void> kept) = 0;
};

struct PointerInfo {
  bool known = false;        // Whether CUDA allocated or pinned the memory.
  std::optional<int> owner;  // Empty for managed and pinned memory, which any device can use.
};

class Driver {
 public:
  virtual ~Driver() = default;

  virtual PointerInfo locate(Address memory) = 0;
  // A default stream belongs to this thread's current device.
  virtual int device_of(Stream stream) = 0;
  // The object lives as long as the process. Making it may wait.
  virtual Gpu& gpu(int ordinal) = 0;
  // Describes each device in one line.
  virtual std::vector<std::string> survey() = 0;
};

struct Entry {
  // Changes whenever the interface in this header or in launch.hpp does.
  static constexpr int current_version = 3;

  int version = current_version;
  // Throws TUTTI_UNSUPPORTED if there is no device.
  Driver& (*driver)() = nullptr;
};

}  // namespace tutti::cuda

extern "C" [[gnu::visibility("default")]] const tutti::cuda::Entry tutti_cuda;
