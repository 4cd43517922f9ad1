// Carries device data between circles, through pinned memory and the host's transports.
//
// A call is cut into legs. The stream copies a leg to the host and says so, the steward runs it on
// a private part of the communicator, and the stream, which has waited for that, copies the result
// back. There are two sets of buffers, so one leg is copied while the one before travels.
#pragma once

#include <deque>

#include "lib/gpu/circle.hpp"

namespace tutti::device {

class Relay {
 public:
  struct Leg {
    uint64_t number = 0;
    std::byte* in = nullptr;
    std::byte* out = nullptr;
  };

  // Collective, and blocks. `wake` is called, on any thread, when `advance` has something to do.
  Relay(Communicator& comm, const Circle& circle, std::function<void()> wake);
  Relay(const Relay&) = delete;
  ~Relay();

  // Of each buffer. It holds a pack for each rank at least.
  [[nodiscard]] size_t buffer_bytes() const { return buffer_bytes_; }
  // All the ranks, and those that have this rank's place in their circles.
  [[nodiscard]] Communicator& whole() const { return *whole_; }
  [[nodiscard]] Communicator& rail() const { return *rail_; }

  // For whoever puts calls on streams: `work` is what the next leg does, and is not yet posted.
  [[nodiscard]] Leg next_leg() const;
  void add(WorkHandle work);

  // For the steward. Returns whether anything changed. A leg's failure is the communicator's.
  bool advance();
  // After a failure: ends every wait for a leg.
  void release();

 private:
  struct EndPart {
    void operator()(Communicator* part) const;
  };
  using Part = std::unique_ptr<Communicator, EndPart>;

  Part make_part(int color);
  Work* leg_at(uint64_t number);
  void pass_on(const Failure& failure, Communicator& part);

  Communicator& comm_;
  cuda::Seat& seat_;
  std::function<void()> wake_;
  size_t buffer_bytes_;
  Pinned buffers_;
  Part whole_;
  Part rail_;

  std::mutex mutex_;
  std::deque<WorkHandle> legs_;  // From the one after the last delivered.
  std::atomic<uint64_t> added_ = 0;
  uint64_t posted_ = 0;
  uint64_t delivered_ = 0;
};

}  // namespace tutti::device
