// What a fused call needs of CUDA's driver. An error of CUDA's is thrown with its text.
#pragma once

#include <tutti/tutti.hpp>

#include "fused/cuda/passes.hpp"
#include "transports/cuda_ipc/driver_api.hpp"

namespace tutti::fused::cuda {

// The classes below must be created, used and destroyed within such a scope.
using tutti::cuda::ContextScope;

struct NamedBuffer {
  const char* name;
  const void* memory;  // May be null.
};

// The primary context in which a call runs: `earlier` if there is one, or else that of the buffers
// or of the stream. Throws if a buffer or the stream belongs to another, or under capture.
CUcontext context_for(std::initializer_list<NamedBuffer> buffers, CUstream stream,
                      CUcontext earlier);

// Memory that is kept from call to call. Outgrown blocks are kept too, since a stream may still
// use them, and freeing would wait for the whole device.
class Memory {
 public:
  // Peers read `registered` memory without a copy.
  explicit Memory(bool registered = false) : registered_(registered) {}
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

  bool registered_;
  std::vector<void*> blocks_;
  size_t size_ = 0;
};

// A point on one stream, for which others can wait.
class Event {
 public:
  Event();
  void record(CUstream stream);
  // Makes `stream` wait for the recorded point.
  void block(CUstream stream) const;

 private:
  detail::Handle<CUevent_st, cuEventDestroy> event_;
};

using Stream = detail::Handle<CUstream_st, cuStreamDestroy>;
Stream make_stream();

class Kernels {
 public:
  // Loads the kernels now: loading may wait for the device, and a peer may wait for a launch.
  Kernels();
  void launch(CUstream stream, Copy pass) const { launch(copy_, stream, pass); }
  void launch(CUstream stream, Finish pass) const { launch(finish_, stream, pass); }

 private:
  static void launch(CUfunction kernel, CUstream stream, auto& pass) {
    launch(kernel, stream, pass.rows, pass.columns, &pass);
  }
  static void launch(CUfunction kernel, CUstream stream, uint32_t rows, uint32_t columns,
                     void* pass);

  CUfunction copy_, finish_;
};

}  // namespace tutti::fused::cuda
