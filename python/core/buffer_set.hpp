// The buffers of one call, which must all be in host memory, or all on a GPU and on one stream.
#pragma once

#include "python/core/calls.hpp"
#include "python/core/layout.hpp"

namespace tutti::python {

// The owner in a span of CUDA memory.
struct GpuOwner {
  nb::object array;
  uintptr_t stream;
  bool blocking;  // A call without a handle blocks until the stream has run it.
};

// The owner in the span of an input's staging array, which is filled only when the call is made.
struct StagedInput {
  nb::object arrays;
  StridedCopy copy;
  bool is_claimed = false;
};

class BufferSet {
 public:
  // Takes a span, None, or a list of those.
  void add(nb::handle spans) {
    if (spans.is_none()) return;
    if (nb::isinstance<nb::list>(spans)) {
      for (const nb::handle span : spans) add(span);
      return;
    }
    const nb::object owner = nb::cast<nb::tuple>(spans)[2];
    const GpuOwner* gpu = nb::isinstance<GpuOwner>(owner) ? nb::inst_ptr<GpuOwner>(owner) : nullptr;
    if (nb::isinstance<StagedInput>(owner)) staged_inputs_.push_back(owner);
    const tutti_memory memory = gpu != nullptr ? TUTTI_MEMORY_CUDA : TUTTI_MEMORY_HOST;
    void* const stream = gpu != nullptr ? reinterpret_cast<void*>(gpu->stream) : nullptr;
    if (std::exchange(has_location_, true) && (memory != memory_ || stream != stream_)) {
      fail(TUTTI_INVALID_ARGUMENT, memory != memory_
                                       ? "the arrays must all lie on the host, or all on a GPU"
                                       : "the arrays belong to different CUDA streams");
    }
    if (gpu == nullptr) host_bytes_ += nb::cast<size_t>(nb::cast<nb::tuple>(spans)[1]);
    memory_ = memory;
    stream_ = stream;
    is_blocking_ = is_blocking_ || (gpu != nullptr && gpu->blocking);
  }

  // Calls run(copy, owner) for each input that has yet to be copied.
  void claim_copies(const auto& run) const {
    for (const nb::object& owner : staged_inputs_) {
      auto& input = *nb::inst_ptr<StagedInput>(owner);
      if (!std::exchange(input.is_claimed, true)) run(input.copy, owner);
    }
  }

  void copy_inputs() const {
    claim_copies([](const StridedCopy& copy, nb::handle /*owner*/) {
      const WithoutGil without_gil;
      copy();
    });
  }

  [[nodiscard]] tutti_options options() const {
    return {.struct_size = sizeof(tutti_options), .stream = stream_, .memory = memory_};
  }
  [[nodiscard]] bool is_blocking() const { return is_blocking_; }
  [[nodiscard]] size_t host_bytes() const { return host_bytes_; }

 private:
  tutti_memory memory_ = TUTTI_MEMORY_HOST;
  void* stream_ = nullptr;
  std::vector<nb::object> staged_inputs_;
  size_t host_bytes_ = 0;
  bool is_blocking_ = false;
  bool has_location_ = false;
};

}  // namespace tutti::python
