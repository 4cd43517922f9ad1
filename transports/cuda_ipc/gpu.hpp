// All that tutti asks of CUDA. The module cuda_ipc implements it, so libtutti needs neither the
// toolkit nor the driver. A CUDA error is thrown as a Failure with its text.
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
  int multiprocessors = 0;
};

struct StreamInfo {
  uint64_t id = 0;  // CUDA never reuses an id, though it may reuse a handle.
  bool is_legacy = false;
};

// The allocation around an address, as another process can open it.
struct Export {
  IpcHandle handle{};
  uint64_t offset = 0;
};

// One device, in its primary context. Any thread may call; its current device is not changed.
class Gpu {
 public:
  virtual ~Gpu() = default;

  [[nodiscard]] virtual const Identity& identity() const = 0;
  // Refuses a stream of another context, and one that is being captured.
  virtual StreamInfo inspect(Stream stream) = 0;
  // Throws the context's sticky error, if it has one.
  virtual void check() = 0;

  // free, free_pinned, unpin and close may wait for all the work on the device, and never throw.
  virtual Address allocate(size_t bytes, size_t zeroed_bytes) = 0;
  virtual void free(Address memory) = 0;
  // The host and the device know this pinned memory by the same address.
  virtual void* allocate_pinned(size_t bytes) = 0;
  virtual void free_pinned(void* memory) = 0;
  virtual Address pin(void* memory, size_t bytes) = 0;
  virtual void unpin(void* memory) = 0;

  // Returns nothing unless the bytes lie within one cudaMalloc allocation.
  virtual std::optional<Export> export_memory(Address memory, size_t bytes) = 0;
  // Maps an allocation that another process exported, and returns its start.
  virtual Address open(const IpcHandle& handle) = 0;
  virtual void close(Address start) = 0;
  // Enables peer access, so that kernels can use the memory of another device of this process.
  virtual void reach(int ordinal) = 0;

  // These enqueue work on the stream. `word` must lie in pinned memory.
  virtual void launch(Stream stream, const Launch& launch, uint32_t blocks) = 0;
  virtual void copy(Stream stream, Address to, Address from, size_t bytes) = 0;
  virtual void write(Stream stream, Address word, uint32_t value) = 0;
  // Blocks the stream until int32_t(*word - value) >= 0.
  virtual void wait(Stream stream, Address word, uint32_t value) = 0;
  virtual void synchronize(Stream stream) = 0;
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
  // The object lives as long as the process.
  virtual Gpu& gpu(int ordinal) = 0;
  // Describes each device in one line.
  virtual std::vector<std::string> survey() = 0;
};

struct Entry {
  // Changes whenever the interface in this header or in launch.hpp does.
  static constexpr int current_version = 1;

  int version = current_version;
  // Throws TUTTI_UNSUPPORTED if there is no device.
  Driver& (*driver)() = nullptr;
};

}  // namespace tutti::cuda

extern "C" [[gnu::visibility("default")]] const tutti::cuda::Entry tutti_cuda;
