// What this library itself asks of CUDA's driver: where a buffer lies, the current device, memory,
// and order between streams. It needs no toolkit, so it knows CUDA memory even in a build of tutti
// that cannot use it, and such a buffer is refused rather than read.
#pragma once

#include <tutti/tutti.h>

#include <optional>

#include "compat/nccl/nccl.hpp"

namespace tutti::nccl {

// The first call loads and starts the driver. With no GPU, all memory is host memory.
bool has_gpu();
// Pinned and managed memory are CUDA memory, since NCCL orders calls on them by their streams.
tutti_memory memory_of(const void* buffer);
bool is_capturing(cudaStream_t stream);
int device_count();
// Empty if this thread has no context.
std::optional<int> current_device();

void* allocate_on_device(size_t bytes);
void free_on_device(void* memory);

// Makes a device current, as NCCL does for a communicator's calls. A default stream then means that
// device's. An allocation within it does not break a capture.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  int capture_mode_;
};

// A stream of the library's own. It is made and used within a DeviceScope.
class SideStream {
 public:
  SideStream();
  SideStream(const SideStream&) = delete;
  ~SideStream();

  [[nodiscard]] cudaStream_t get() const { return stream_; }
  void wait_for(cudaStream_t other) const { order(other, stream_); }
  void block(cudaStream_t other) const { order(stream_, other); }

 private:
  void order(cudaStream_t earlier, cudaStream_t later) const;

  cudaStream_t stream_ = nullptr;
  void* event_ = nullptr;
};

}  // namespace tutti::nccl
