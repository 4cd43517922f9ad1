// A rank's GPU and its stream. The driver is loaded at run time, so the programs need none to
// start.
#pragma once

#include <cstddef>
#include <span>

namespace tutti::perf {

class Gpu {
 public:
  // Becomes the calling thread's device. An index beyond the last device starts again at the first.
  explicit Gpu(int index);

  void* stream() const { return stream_; }
  // It is never freed: that would wait for other threads' kernels, which may wait for this one.
  std::byte* allocate(size_t bytes) const;
  // These three wait for the stream.
  void synchronize() const;
  void upload(std::byte* to, std::span<const std::byte> from) const;
  void download(std::span<std::byte> to, const std::byte* from) const;

 private:
  void* stream_ = nullptr;
};

}  // namespace tutti::perf
