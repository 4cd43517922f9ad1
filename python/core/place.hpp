// Where the buffers of a call lie: on the host, or on a GPU and in the order of one stream.
#pragma once

#include "python/core/calls.hpp"
#include "python/core/layout.hpp"

namespace tutti::python {

// The owner in a span of CUDA memory.
struct OnGpu {
  nb::object array;
  uintptr_t stream;
  bool blocks;  // A call without a handle waits for the stream to pass it.
};

// The owner in the span of an input's stand-in, which is filled only when its call is made.
struct Uncopied {
  nb::object arrays;
  Copy copy;
  bool is_claimed = false;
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
    if (nb::isinstance<Uncopied>(owner)) uncopied_.push_back(owner);
    const tutti_memory memory = gpu != nullptr ? TUTTI_MEMORY_CUDA : TUTTI_MEMORY_HOST;
    void* const stream = gpu != nullptr ? reinterpret_cast<void*>(gpu->stream) : nullptr;
    if (std::exchange(is_known_, true) && (memory != memory_ || stream != stream_)) {
      fail(TUTTI_INVALID_ARGUMENT, memory != memory_
                                       ? "the arrays must all lie on the host, or all on a GPU"
                                       : "the arrays belong to different CUDA streams");
    }
    if (gpu == nullptr) host_bytes_ += nb::cast<size_t>(nb::cast<nb::tuple>(spans)[1]);
    memory_ = memory;
    stream_ = stream;
    blocks_ = blocks_ || (gpu != nullptr && gpu->blocks);
  }

  // Calls run(copy, owner) for each input that has yet to be copied.
  void claim_copies(const auto& run) const {
    for (const nb::object& owner : uncopied_) {
      auto& input = *nb::inst_ptr<Uncopied>(owner);
      if (!std::exchange(input.is_claimed, true)) run(input.copy, owner);
    }
  }

  void copy_inputs() const {
    claim_copies([](const Copy& copy, nb::handle /*owner*/) {
      const WithoutGil without_gil;
      copy();
    });
  }

  [[nodiscard]] tutti_options options() const {
    return {.struct_size = sizeof(tutti_options), .stream = stream_, .memory = memory_};
  }
  [[nodiscard]] bool blocks() const { return blocks_; }
  [[nodiscard]] size_t host_bytes() const { return host_bytes_; }

 private:
  tutti_memory memory_ = TUTTI_MEMORY_HOST;
  void* stream_ = nullptr;
  std::vector<nb::object> uncopied_;
  size_t host_bytes_ = 0;
  bool blocks_ = false;
  bool is_known_ = false;
};

}  // namespace tutti::python
