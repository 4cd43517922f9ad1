// A communicator's sends and receives of device memory. Each goes whole through a pinned buffer, as
// an ordinary message, so the other end may have either kind of memory.
//
// A send's stream only copies, and never waits for the peer. A receive's waits for the message.
#pragma once

#include <list>

#include "lib/communicator/communicator.hpp"
#include "lib/gpu/pinned.hpp"

namespace tutti::device {

class Parcels {
 public:
  // `wake` is called, on any thread, when `advance` has something to do.
  Parcels(Communicator& comm, cuda::Gpu& gpu, std::function<void()> wake)
      : comm_(comm), gpu_(gpu), wake_(std::move(wake)) {}

  // Whatever happens, it sees to it that the transfer's part ends. If the caller has no handle from
  // which to learn of a failure, that is the communicator's.
  void enqueue(Work& work, const Transfer& transfer, cuda::Stream stream, bool has_handle);

  // For the steward. Returns whether anything changed.
  bool advance();
  [[nodiscard]] bool is_empty() const { return unfinished_ == 0; }
  // The device is ruined, so nothing on it will ever end, and nothing writes any more.
  void abandon() { abandoned_ = true; }
  // Once it is empty.
  void free_buffers() { spare_.clear(); }

 private:
  // Lies before the data.
  struct alignas(256) Flags {
    uint32_t arrived;  // The stream of a receive may go on.
    uint32_t passed;   // The stream is done with the buffer.
  };

  struct Parcel {
    [[nodiscard]] Flags& flags() const { return *reinterpret_cast<Flags*>(buffer.get()); }

    Work* work;
    const Transfer* transfer;
    bool has_handle;
    size_t capacity;
    Pinned buffer;
    WorkHandle message;  // Null until it is posted.
    std::optional<Failure> failure;
  };

  Pinned take_buffer(size_t capacity);
  void post(Parcel& parcel);
  bool has_ended(Parcel& parcel, std::set<std::pair<int, uint64_t>>& held_tags);
  void finish(Parcel& parcel);

  Communicator& comm_;
  cuda::Gpu& gpu_;
  std::function<void()> wake_;
  std::atomic<size_t> unfinished_ = 0;
  std::atomic<bool> abandoned_ = false;

  std::mutex mutex_;
  std::list<Parcel> added_;
  // Freeing pinned memory waits for the whole device, so buffers are kept until the end.
  std::multimap<size_t, Pinned> spare_;
  std::list<Parcel> parcels_;  // The steward's.
};

}  // namespace tutti::device
