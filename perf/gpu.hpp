// A rank's GPU and its stream. The driver is loaded at run time, so the programs need none to
// start.
#pragma once

#include <cstddef>
#include <span>

namespace tutti::perf {

class Gpu {
 public:
  // Makes device `index`, modulo the number of devices, current on the calling thread.
  explicit Gpu(int index);

  void* stream() const { return stream_; }
  // The memory is never freed: cuMemFree waits for other threads' kernels, which may be waiting for
  // this thread.
  std::byte* allocate(size_t bytes) const;
  // These three wait for the stream.
  void synchronize() const;
  void upload(std::byte* to, std::span<const std::byte> from) const;
  void download(std::span<std::byte> to, const std::byte* from) const;

 private:
  void* stream_ = nullptr;
};

}  // namespace tutti::perf
