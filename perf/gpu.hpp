// A rank's GPU and its stream. The driver is loaded at run time, so the programs need none to
// start.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

namespace tutti::perf {

struct GpuInfo {
  int ordinal;
  std::string bus, name;
};

bool has_gpu_driver();
// At least 1; it throws if there is no GPU.
int count_gpus();
GpuInfo describe_gpu(int ordinal);

// A CUDA graph, and its executable form.
struct Graph {
  std::shared_ptr<void> captured, executable;
};

// Each method makes the GPU current on the calling thread.
class Gpu {
 public:
  // The ordinal comes from describe_gpu, which has started the driver.
  explicit Gpu(int ordinal);

  void* stream() const { return stream_; }
  // The memory is never freed: cuMemFree waits for other threads' kernels, which may be waiting for
  // this thread.
  std::byte* allocate(size_t bytes) const;
  // These three wait for the stream.
  void synchronize() const;
  void upload(std::byte* to, std::span<const std::byte> from) const;
  void download(std::span<std::byte> to, const std::byte* from) const;

  // The capture restricts only this thread's calls, since other threads drive ranks of their own.
  void begin_capture() const;
  Graph end_capture() const;
  // The thread must have ended all its captures.
  void instantiate(Graph& graph) const;
  void launch(const Graph& graph) const;

 private:
  void call(const char* name, auto... arguments) const;

  void* context_ = nullptr;
  void* stream_ = nullptr;
};

}  // namespace tutti::perf
