// The shared memory of a chaos run. Each process records its calls there, so the record outlives a
// kill. The supervisor reads only the atomics until all the processes have ended.
#pragma once

#include <semaphore.h>

#include <atomic>

#include "tests/chaos/scenario.hpp"

namespace tutti::testing::chaos {

// Seconds on a clock that all processes share. It is never 0, so 0 stands for "not yet".
double now();
void sleep_seconds(double seconds);

// Wakes a thread of any process of the run.
class Semaphore {
 public:
  Semaphore() { sem_init(&semaphore_, 1, 0); }
  void post() { sem_post(&semaphore_); }
  void wait_for(double seconds);

 private:
  sem_t semaphore_{};
};

// A communicator's name is derived from its parent's. So if two groups each believe that they are
// the successor of one communicator, they have the same name, and the checks notice.
inline constexpr uint64_t first_comm = 1;

// One call of tutti.
struct Event {
  bool has_ended() const { return ended != 0; }
  bool succeeded() const { return has_ended() && status == TUTTI_OK; }
  bool failed() const { return has_ended() && status != TUTTI_OK; }
  bool is_send() const { return phase == Phase::message && sends; }
  bool is_receive() const { return phase == Phase::message && !sends; }

  Phase phase = Phase::none;
  int process = 0;
  uint64_t comm = 0;  // 0 in init and rejoin
  int rank = 0;
  int call = -1;  // The index among the communicator's collective calls, or a message's tag.

  // Fields of a collective or an admit.
  uint32_t mask = 0;  // A bit for each active rank, or 0 if the communicator has failed.
  uint32_t admitted = 0;
  bool needs_all = false;      // No rank can finish the call until every rank has entered it.
  bool is_mismatched = false;  // The fault `mismatch` has changed the call.

  // Fields of a send or receive. Several messages share a tag, and each carries its index.
  bool sends = false;
  bool is_dropped = false;  // The handle was released at once, so there is no status.
  int peer = 0;
  int index = 0;
  int received = -1;  // The index of the message that arrived intact, or -1.
  size_t bytes = 0;

  // Fields of a call that creates a communicator.
  uint64_t child = 0;
  int key = 0;
  int child_rank = 0;
  int child_size = 0;

  tutti_status status = TUTTI_OK;
  bool is_fatal = false;  // The whole communicator had failed, and not only this call.
  std::array<char, 400> error{};
  double began = 0;
  double ended = 0;  // Written last.
};

struct Journal {
  static constexpr int capacity = 1024;

  // The events are not constructed here, so that only the pages in use are touched.
  Journal() {}  // NOLINT(bugprone-*)
  std::span<const Event> events() const { return {slots, static_cast<size_t>(count)}; }

  int rank = 0;
  int host = 0;
  bool rejoins = false;
  pid_t pid = 0;
  std::atomic<Phase> phase{Phase::none};
  std::atomic<double> init_ended{0};
  std::atomic<double> left{0};  // When the process left the job early, or 0.
  // The longest time for which a thread of the process was ready and did not run.
  std::atomic<double> longest_stall{0};
  std::array<char, TUTTI_TICKET_SIZE> ticket{};  // Written before `init_ended`.
  Semaphore injector;
  std::atomic<int> count{0};
  union {
    Event slots[capacity];
  };
};

// When and where one of the scenario's faults was injected.
struct Injection {
  std::atomic<double> due{0};
  std::atomic<double> time{0};
  std::atomic<int> process{0};
  std::atomic<Phase> phase{Phase::none};
  std::atomic<double> ended{0};  // When the victim was resumed or the cut was mended.
};

struct SharedState {
  // Process r is the first process of rank r. Each rank has at most one replacement.
  std::array<Journal, 2 * max_ranks> journals;
  std::atomic<int> processes{0};
  std::array<Injection, 2> injections;
  Semaphore supervisor;
  // When some rank last shrank a communicator, or finished a call without a lost rank.
  std::atomic<double> went_on{0};
  // A bit for each rank that the first communicator has lost, and the host of a rank that saw the
  // loss.
  std::atomic<uint32_t> lost{0};
  std::atomic<int> survivors_host{0};
  // A bit for each rank whose replacement has joined, or never will.
  std::atomic<uint32_t> settled{0};
};

// Zeroed pages that forked children share.
std::shared_ptr<void> map_shared(size_t bytes);

// One line, with times counted from `origin`.
std::string describe(const Event& event, double origin);

}  // namespace tutti::testing::chaos
