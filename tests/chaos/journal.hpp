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

// Communicators are named by their descent, so two groups that each believe that they are the
// successor of one communicator have one name.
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
  int call = -1;  // The place among the communicator's collective calls; for a message, its tag.

  // Of a collective or admit.
  uint32_t mask = 0;  // A bit for each active rank, or 0 if the communicator has failed.
  uint32_t admitted = 0;
  bool needs_all = false;  // No rank can finish it without every other.
  bool is_odd = false;     // The fault `mismatch` has changed it.

  // Of a message. Several have one tag, and each carries its index.
  bool sends = false;
  bool is_dropped = false;  // Its handle was released at once, so it has no status of its own.
  int peer = 0;
  int index = 0;
  int received = -1;  // The index of the message that is whole in the buffer.
  size_t bytes = 0;

  // Of a call that makes a communicator.
  uint64_t child = 0;
  int key = 0;
  int child_rank = 0;
  int child_size = 0;

  tutti_status status = TUTTI_OK;
  bool is_fatal = false;  // The communicator had failed when the call did.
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
  std::atomic<double> left{0};  // When it chose to leave the job before the program's end.
  // The longest time for which a thread of the process was ready and did not run.
  std::atomic<double> longest_stall{0};
  std::array<char, TUTTI_TICKET_SIZE> ticket{};  // Written before `init_ended`.
  Semaphore injector;
  std::atomic<int> count{0};
  union {
    Event slots[capacity];
  };
};

// What became of a fault.
struct Strike {
  std::atomic<double> due{0};
  std::atomic<double> time{0};
  std::atomic<int> process{0};
  std::atomic<Phase> phase{Phase::none};
  std::atomic<double> ended{0};  // When the victim was resumed or the cut was mended.
};

struct SharedState {
  // Process r is rank r's first, and each rank has at most one more.
  std::array<Journal, 2 * max_ranks> journals;
  std::atomic<int> processes{0};
  std::array<Strike, 2> strikes;
  Semaphore supervisor;
  // Some ranks have shrunk a communicator, or have finished a call without a rank.
  std::atomic<double> went_on{0};
  // The ranks that a mask of the first communicator has lacked, and a host that saw such a mask.
  std::atomic<uint32_t> lost{0};
  std::atomic<int> survivors_host{0};
  // The ranks whose replacement has come, or will never come.
  std::atomic<uint32_t> settled{0};
};

// Zeroed pages that forked children share.
std::shared_ptr<void> map_shared(size_t bytes);

// One line, with times counted from `origin`.
std::string describe(const Event& event, double origin);

}  // namespace tutti::testing::chaos
