// Runs a function as the ranks of a job, in forked processes or as threads of one forked process.
// The test's own process stays single-threaded and never calls tutti, so forking is safe even
// under ThreadSanitizer. Ranks check with the RANK_ macros, never with Catch2's.
//
//   run({.size = 3, .settings = {{"transports", "tcp"}}},
//       [](Rank& me) { RANK_OK(tutti_barrier(me.comm, nullptr, nullptr)); });
#pragma once

#include <fmt/core.h>
#include <sys/types.h>
#include <tutti/tutti.h>

#include <chrono>
#include <csignal>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tests/support/board.hpp"

// The RANK_ macros work on any thread of a rank. A failure ends the rank's process and fails the
// test.
#define RANK_CHECK(condition, ...)            \
  ((condition) ? void()                       \
               : ::tutti::testing::fail_rank( \
                     {__FILE__, __LINE__, #condition} __VA_OPT__(, fmt::format(__VA_ARGS__))))
// Checks that `call` returns `status`, and that tutti_last_error() contains each further argument.
#define RANK_FAILS(call, status, ...) \
  ::tutti::testing::check_status({__FILE__, __LINE__, #call}, call, status, {__VA_ARGS__})
#define RANK_OK(call) \
  ::tutti::testing::check_status({__FILE__, __LINE__, #call}, call, TUTTI_OK, {})

namespace tutti::testing {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr bool sanitized = true;
#else
inline constexpr bool sanitized = false;
#endif

struct CheckSite {
  const char* file;
  int line;
  const char* expression;
};
[[noreturn]] void fail_rank(const CheckSite& site, std::string_view detail = {});
void check_status(const CheckSite& site, tutti_status status, tutti_status expected,
                  std::initializer_list<std::string_view> phrases);

inline bool contains(std::string_view text, std::string_view phrase) {
  return text.find(phrase) != std::string_view::npos;
}

using Settings = std::map<std::string, std::string>;
using ConfigPointer = std::unique_ptr<tutti_config, decltype(&tutti_config_destroy)>;

// Call this only in a rank. A setting that tutti refuses fails the rank.
ConfigPointer make_config(const Settings& settings);

class Descriptor {
 public:
  // `number` is the result of the system call named `origin`. Throws if it is negative.
  Descriptor(int number, const char* origin);
  Descriptor(Descriptor&& other) noexcept;
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor();
  int get() const { return number_; }

 private:
  int number_;
};

// A free loopback port. It is bound but not listening, so the kernel gives it to nobody else while
// a listener with SO_REUSEADDR can still take it.
class ReservedPort {
 public:
  ReservedPort();
  int number() const { return number_; }
  std::string address() const { return fmt::format("127.0.0.1:{}", number_); }

 private:
  Descriptor socket_;
  int number_;
};

struct Rank {
  // Calls tutti_comm_init with `settings`, into `comm`.
  tutti_status init();
  // Calls tutti_comm_destroy and clears `comm`.
  tutti_status destroy();

  void signal(std::string_view key, std::string_view value = {}) const;
  // Sleeps until `key` has been signalled `times` times, and returns its first value.
  std::string await(std::string_view key, int times = 1) const;
  // A barrier of all the job's ranks that does not use tutti. Each key can be used once.
  void meet(std::string_view key) const;
  // Says what this rank is doing, for the report if the job fails or hangs.
  void note(std::string_view text) const;

  int rank;
  int size;
  Board& board;
  // The job's settings. A rank that is a process also gets `rank`, `size` and `address`, unless the
  // job sets them.
  Settings settings;
  // Unless this is null after the body, it is destroyed then, and the destroy must succeed.
  tutti_comm* comm = nullptr;
};

using RankFunction = std::function<void(Rank&)>;

struct JobOptions {
  int size = 2;
  Settings settings;
  // If true, the ranks are threads of one process, and come from tutti_comm_init_all.
  bool threads = false;
  // If false, the body starts with no communicator.
  bool init = true;
  // Runs first in each process, and may change the rank's settings.
  RankFunction before_init;
  std::chrono::seconds deadline{120};
};

// Any failure of a job reaches Catch2 as an exception, whose text has each rank's exit status, last
// note and output. Every wait throws at the deadline, or once a rank has failed a check or a
// sanitizer has reported an error. The destructor kills the ranks that are left.
class Job {
 public:
  Job(JobOptions options, const RankFunction& body);
  ~Job();

  const ReservedPort& port() const { return port_; }
  pid_t pid(int rank) const { return processes_.at(index_of(rank)).pid; }
  // The rank's stderr and stdout so far.
  std::string output(int rank) const;

  void signal(std::string_view key, std::string_view value = {}) { board_.post(key, value); }
  std::string await(std::string_view key, int times = 1);

  void kill(int rank, int signal_number = SIGKILL);
  // Sends SIGSTOP, and returns once the rank has stopped.
  void stop(int rank);
  // Waits until the rank has stopped itself.
  void await_stop(int rank);
  void resume(int rank) { kill(rank, SIGCONT); }

  // Waits for the rank to end, and runs the body in a new process with some settings changed.
  void replace(int rank, const Settings& changes);

  // Waits for the rank to end. Returns its exit status, or minus the signal that ended it. finish()
  // then accepts any status from this rank.
  int wait(int rank);
  // Waits for all the ranks. Each must exit with status 0, unless it was killed or waited for.
  void finish();

 private:
  struct Process {
    Descriptor output;
    pid_t pid = 0;
    std::optional<int> end;
    bool may_fail = false;
  };

  size_t index_of(int rank) const { return options_.threads ? 0 : rank; }
  Process start(int rank, Settings settings);
  void poll_until(std::string_view goal, const std::function<bool()>& reached);
  void reap();
  void kill_all();
  [[noreturn]] void fail(std::string_view reason);

  JobOptions options_;
  RankFunction body_;
  std::chrono::steady_clock::time_point deadline_;
  ReservedPort port_;
  Board board_;
  std::vector<Process> processes_;
};

inline void run(JobOptions options, const RankFunction& body) {
  Job(std::move(options), body).finish();
}

}  // namespace tutti::testing
