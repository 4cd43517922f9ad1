// A communicator's collectives on device memory, from the moment at which they are put on a stream
// until it has passed them. It finds out why when one stands still, and releases it after a
// failure.
//
// Two threads help. The steward calls `advance`, and never CUDA: a caller in cudaFree can hold the
// driver's locks while it waits for a stream that waits for the steward. The keeper makes the calls
// to CUDA that nobody else is there to make.
#pragma once

#include "lib/control/watchdog.hpp"
#include "lib/gpu/schedules.hpp"

namespace tutti::device {

class Calls {
 public:
  // Collective, and blocks.
  Calls(Communicator& comm, cuda::Gpu& gpu, const std::function<void()>& wake);
  Calls(const Calls&) = delete;
  ~Calls() {
    if (control_.failure.is_set()) circle_.release();
  }

  // One thread at a time calls these. `admit` refuses a stream on which the calls would hang.
  void admit(const cuda::StreamInfo& stream, size_t operations);
  // Whatever happens, it sees to it that the operation's part ends.
  void enqueue(Work& work, size_t index, cuda::Stream stream, const cuda::StreamInfo& facts);
  [[nodiscard]] bool needs_steward() const { return relay_.has_value(); }

  // Any thread may finish the calls that have ended. Returns whether there were any.
  bool retire();
  [[nodiscard]] bool is_empty() const;
  [[nodiscard]] bool has_given_up() const { return word(circle_.seat().failed) != 0; }
  // For the steward. Returns whether anything changed.
  bool advance();
  // The device is ruined, so nothing on it will ever end, and nothing writes any more.
  void abandon() { abandoned_through_ = UINT64_MAX; }

  // For the keeper: tends the loans, and then sleeps for a nap at most.
  void keep();
  void wake_keeper() { circle_.board()->announce(); }

 private:
  struct Pending {
    uint64_t ticket;
    Work* work;
    size_t index;
  };

  // The oldest call, copied, since another thread may finish it.
  struct Oldest {
    uint64_t ticket;
    uint64_t number;  // In the history, or 0.
    std::string text;
    double timeout;
    uint64_t expected_count;
  };

  // A wait in which nothing has moved.
  struct Stall {
    uint64_t progress;
    double since = now();
    double compared_at = since;
    Stopwatch stopwatch;
    bool has_warned = false;
  };

  void put_on_stream(const Operation& operation, uint64_t ticket, cuda::Stream stream);
  [[nodiscard]] std::optional<Oldest> find(uint64_t ticket) const;
  void explain_verdict();
  void examine();
  std::string find_straggler(const Oldest& call);

  Communicator& comm_;
  ControlPlane& control_;
  Circle circle_;
  Loans loans_;
  std::optional<Relay> relay_;

  uint64_t tickets_ = 0;
  uint64_t signature_ = 0;
  uint64_t last_stream_ = 0;

  mutable std::mutex mutex_;
  std::deque<Pending> pending_;
  std::atomic<size_t> unfinished_ = 0;  // Those, and the ones whose callbacks are running.
  std::atomic<uint64_t> abandoned_through_ = 0;

  Watchdog watchdog_;
  std::optional<Stall> stall_;
};

}  // namespace tutti::device
