// A link's access to the memory of a GPU. Pointers into that memory only ever go to a NIC.
//
// A NIC writes a read's bytes to the GPU and its completion to the host, and PCIe does not order
// writes to different places. A PCIe read cannot overtake earlier writes to the same place, though.
// So each NIC then reads a byte back from the GPU, through a rail that leads to itself.
#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "transports/verbs/fabric.hpp"
#include "transports/verbs/rail.hpp"

namespace tutti::verbs {

class GpuPath {
 public:
  // Null unless every NIC can reach the memory. The fabric must outlive the path.
  static std::unique_ptr<GpuPath> try_make(Fabric& fabric, const DeviceMemory& memory,
                                           size_t rail_count) {
    auto path = std::make_unique<GpuPath>();
    path->bytes_ = memory.bytes;
    path->memory_ = fabric.pinning.pin_gpu(memory);
    if (!path->memory_) return nullptr;
    try {
      path->sink_ = fabric.pinning.take_block(sink_bytes);
      for (size_t index = 0; index < rail_count; ++index) {
        Rail& loop = path->loops_.emplace_back(fabric.devices[index], fabric.ports[index],
                                               fabric.settings, loop_sends, 0);
        loop.connect(loop.address());
      }
    } catch (const std::runtime_error&) {
      return nullptr;
    }
    return path;
  }

  // Throws unless the bytes are one message within the memory.
  [[nodiscard]] Pinned at(uint64_t address, size_t size) const {
    const auto start = reinterpret_cast<uintptr_t>(memory_->data);
    const uint64_t offset = address - start;
    if (offset >= bytes_ || size > std::min(bytes_ - offset, max_message_bytes)) {
      throw Failure(TUTTI_INVALID_ARGUMENT,
                    fmt::format("a message of {} bytes at {:#x} is too large, or lies outside the "
                                "{} bytes of GPU memory at {:#x}",
                                size, address, bytes_, start));
    }
    return {reinterpret_cast<std::byte*>(address), memory_->on_rail};
  }

  // For when the reads into `landing` have completed. It is called until it returns true, and then
  // their bytes have reached the GPU.
  bool flush(const Pinned& landing) {
    if (!std::exchange(is_flushing_, true)) {
      for (size_t index = 0; index < loops_.size(); ++index) {
        loops_[index].read({{sink_.data, 1},
                            sink_.on_rail.at(index)->local_key(),
                            reinterpret_cast<uintptr_t>(landing.data),
                            landing.on_rail.at(index)->remote_key()});
      }
    }
    for (Rail& loop : loops_) loop.poll([](uint32_t /*note*/) {});
    is_flushing_ = std::ranges::any_of(loops_, &Rail::is_reading);
    return !is_flushing_;
  }

  // The last look before a sleep may start a flush, so the loops are armed even while idle.
  void arm(std::vector<pollfd>& entries) {
    for (Rail& loop : loops_) entries.push_back(loop.arm());
  }
  void clear_events() {
    for (Rail& loop : loops_) loop.clear_events();
  }

 private:
  static constexpr size_t sink_bytes = 4096;
  static constexpr uint64_t loop_sends = 2;  // A loop has one read under way at a time.

  std::shared_ptr<const Pinned> memory_;
  size_t bytes_ = 0;
  Pinned sink_;  // Takes the bytes that are read back, which nobody needs.
  bool is_flushing_ = false;
  std::vector<Rail> loops_;  // Last, so that the devices stop before any memory goes.
};

}  // namespace tutti::verbs
