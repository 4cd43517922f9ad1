// Where the buffers of a call lie: on the host, or on a GPU and in the order of one stream.
#pragma once

#include "python/core/calls.hpp"

namespace tutti::python {

// The owner in a span of CUDA memory.
struct OnGpu {
  nb::object array;
  uintptr_t stream;
  bool blocks;  // A call without a handle waits for the stream to pass it.
};

class Place {
 public:
  // Takes a span, None, or a list of those.
  void add(nb::handle spans) {
    if (spans.is_none()) return;
    if (nb::isinstance<nb::list>(spans)) {
      for (const nb::handle span : spans) add(span);
      return;
    }
    const nb::object owner = nb::cast<nb::tuple>(spans)[2];
    const OnGpu* gpu = nb::isinstance<OnGpu>(owner) ? nb::inst_ptr<OnGpu>(owner) : nullptr;
    const tutti_memory memory = gpu != nullptr ? TUTTI_MEMORY_CUDA : TUTTI_MEMORY_HOST;
    void* const stream = gpu != nullptr ? reinterpret_cast<void*>(gpu->stream) : nullptr;
    if (std::exchange(is_known_, true) && (memory != memory_ || stream != stream_)) {
      fail(TUTTI_INVALID_ARGUMENT, memory != memory_
                                       ? "the arrays must all lie on the host, or all on a GPU"
                                       : "the arrays belong to different CUDA streams");
    }
    memory_ = memory;
    stream_ = stream;
    blocks_ = blocks_ || (gpu != nullptr && gpu->blocks);
  }

  [[nodiscard]] tutti_options options() const {
    return {.struct_size = sizeof(tutti_options), .stream = stream_, .memory = memory_};
  }
  [[nodiscard]] bool blocks() const { return blocks_; }

 private:
  tutti_memory memory_ = TUTTI_MEMORY_HOST;
  void* stream_ = nullptr;
  bool blocks_ = false;
  bool is_known_ = false;
};

}  // namespace tutti::python
