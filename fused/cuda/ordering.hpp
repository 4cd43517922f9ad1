// The order of a fused call's work: between the caller's stream and the library's, and between
// calls, which share their scratch memory whether they are plain or replayed.
#pragma once

#include <list>

#include "fused/cuda/driver.hpp"

namespace tutti::fused::cuda {

// The stream that makes the products, and the events between it and the caller's. A call records
// each event before it waits for it, so no wait crosses the edge of a capture.
class Branch {
 public:
  static constexpr size_t slots = 2;

  explicit Branch(CUcontext context)
      : multiplied_(context), freed_{CudaEvent(context), CudaEvent(context)} {}

  [[nodiscard]] const OwnStream& stream() const { return stream_; }
  // The branch starts behind the work on the caller's stream, and joins its capture.
  void fork(CUstream callers) {
    for (CudaEvent& event : freed_) event.record(callers);
    await_slot(0);
  }
  // Makes the caller's stream wait for the products so far.
  void join(CUstream callers) {
    multiplied_.record(stream_.get());
    multiplied_.block(callers);
  }
  void free_slot(size_t slot, CUstream callers) { freed_[slot].record(callers); }
  void await_slot(size_t slot) { freed_[slot].block(stream_.get()); }

 private:
  OwnStream stream_;
  CudaEvent multiplied_;
  std::array<CudaEvent, slots> freed_;
};

class CallOrder {
 public:
  explicit CallOrder(CUcontext context) : context_(context), last_call_(context), plain_(context) {}

  // Puts the stream behind the previous call or replay, which may be on another stream. If the
  // stream is being captured, its graph keeps `scratch`.
  Branch& begin(CUstream callers, std::shared_ptr<void> scratch);
  // The branch must have been joined.
  void end(CUstream callers);

 private:
  // A branch cannot leave a capture before its end, and plain calls or other captures may come
  // meanwhile. So each open capture has a branch of its own.
  struct Captured {
    explicit Captured(CUcontext context) : branch(context) {}

    Branch branch;
    uint64_t id = 0;
    std::optional<CudaCapture> nodes;
  };

  Captured& captured_for(uint64_t id, CUstream callers, std::shared_ptr<void> scratch);

  CUcontext context_;
  CudaEvent last_call_;  // A graph reaches it only through nodes, so no capture ever owns it.
  Branch plain_;
  std::list<Captured> captured_;
  Captured* current_ = nullptr;  // Null in a plain call.
};

}  // namespace tutti::fused::cuda
