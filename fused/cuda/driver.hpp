// What a fused call needs of CUDA's driver. An error of CUDA's is thrown with its text.
#pragma once

#include <mutex>
#include <tutti/tutti.hpp>

#include "fused/cuda/passes.hpp"
#include "transports/cuda_ipc/capture.hpp"

namespace tutti::fused::cuda {

// The classes below must be created, used and destroyed within such a scope.
using tutti::cuda::ContextScope;
using tutti::cuda::CudaCapture;
using tutti::cuda::CudaEvent;

struct NamedBuffer {
  const char* name;
  const void* memory;  // May be null.
};

// The primary context in which a call runs: `earlier` if there is one, or else that of the buffers
// or of the stream. Throws if a buffer or the stream belongs to another, or if a capture has made
// the stream unusable.
CUcontext context_for(std::initializer_list<NamedBuffer> buffers, CUstream stream,
                      CUcontext earlier);

// Memory that is kept from call to call. Outgrown blocks are kept too, since a stream or a graph
// may still use them, and freeing would wait for the whole device.
class Memory {
 public:
  Memory() = default;
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();

  // The result is aligned to 256 bytes. The previous contents may be lost.
  template <class T = std::byte>
  T* reserve(size_t count) {
    if (count * sizeof(T) > size_) grow(count * sizeof(T));
    return size_ == 0 ? nullptr : static_cast<T*>(blocks_.back());
  }

 private:
  void grow(size_t bytes);

  std::vector<void*> blocks_;
  size_t size_ = 0;
};

class OwnStream {
 public:
  OwnStream();
  OwnStream(const OwnStream&) = delete;
  OwnStream& operator=(const OwnStream&) = delete;
  ~OwnStream();

  [[nodiscard]] CUstream get() const { return stream_; }
  // A stream that has joined a capture stays in it until the capture ends, even after an error.
  [[nodiscard]] bool is_in_capture() const;

 private:
  CUstream stream_ = nullptr;
};

class Kernels {
 public:
  // Loads the kernels at the context's first use: loading may wait for the device, and a peer may
  // wait for a launch.
  static const Kernels& of(CUcontext context);

  void launch(CUstream stream, Copy pass) const { launch(copy_, stream, pass); }
  void launch(CUstream stream, Finish pass) const { launch(finish_, stream, pass); }

 private:
  static void launch(CUfunction kernel, CUstream stream, auto& pass) {
    launch(kernel, stream, pass.rows, pass.columns, &pass);
  }
  static void launch(CUfunction kernel, CUstream stream, uint32_t rows, uint32_t columns,
                     void* pass);

  std::once_flag is_loaded_;
  CUfunction copy_ = nullptr, finish_ = nullptr;
};

}  // namespace tutti::fused::cuda
