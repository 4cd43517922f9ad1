// Forks the ranks of a test's job, watches them, and reports how they ended.
#include "tests/support/job.hpp"

#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <system_error>
#include <thread>
#include <utility>

namespace tutti::testing {
namespace {

using namespace std::chrono_literals;

constexpr int failed_check = 97;  // an exit status
constexpr auto poll_interval = 1ms;

thread_local int this_rank = -1;

template <class Result>
Result checked(Result result, const char* origin) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), origin);
  return result;
}

// An exception must not unwind into the forked copy of Catch2.
void guarded(const RankFunction& function, Rank& me) {
  this_rank = me.rank;
  try {
    function(me);
  } catch (const std::exception& error) {
    fail_rank({__FILE__, __LINE__, "no exception"}, error.what());
  }
}

void run_body(const RankFunction& body, Rank& me) {
  guarded(body, me);
  if (me.comm != nullptr) RANK_OK(me.destroy());
}

void run_threads(const RankFunction& body, const Rank& first) {
  std::vector<tutti_comm*> comms(first.size);
  RANK_OK(tutti_comm_init_all(make_config(first.settings).get(), first.size, comms.data()));
  std::vector<std::jthread> threads;
  threads.reserve(comms.size());
  for (int rank = 0; rank < first.size; ++rank) {
    threads.emplace_back([&, rank] {
      Rank me{rank, first.size, first.board, first.settings, comms[rank]};
      run_body(body, me);
    });
  }
}

void run_process(const JobOptions& options, const RankFunction& body, Rank me) noexcept {
  this_rank = me.rank;
  if (options.before_init) guarded(options.before_init, me);
  if (options.threads) return run_threads(body, me);
  if (options.init) RANK_OK(me.init());
  run_body(body, me);
}

void leave_test_process(pid_t parent, int output) noexcept {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(EXIT_FAILURE);
  dup2(output, STDOUT_FILENO);
  dup2(output, STDERR_FILENO);
  // Catch2 has handlers for the fatal signals, and a test runner may ignore SIGPIPE.
  for (int number : {SIGINT, SIGILL, SIGFPE, SIGSEGV, SIGTERM, SIGABRT, SIGPIPE}) {
    std::signal(number, SIG_DFL);
  }
}

std::string describe_end(std::optional<int> end) {
  if (!end) return "was still running";
  if (*end == failed_check) return "failed a check";
  if (*end < 0) return fmt::format("ended by signal {} ({})", -*end, strsignal(-*end));
  return fmt::format("exited with status {}", *end);
}

}  // namespace

void fail_rank(const CheckSite& site, std::string_view detail) {
  const std::string who = this_rank < 0 ? "a thread" : fmt::format("rank {}", this_rank);
  fmt::print(stderr, "{}:{}: {} expected {}\n  {}\n", site.file, site.line, who, site.expression,
             detail);
  _exit(failed_check);
}

void check_status(const CheckSite& site, tutti_status status, tutti_status expected,
                  std::initializer_list<std::string_view> phrases) {
  if (status != expected) {
    fail_rank(site, fmt::format("to give status {}, not {}: {}", static_cast<int>(expected),
                                static_cast<int>(status),
                                status == TUTTI_OK ? "success" : tutti_last_error()));
  }
  for (std::string_view phrase : phrases) {
    if (!contains(tutti_last_error(), phrase)) {
      fail_rank(site, fmt::format("to say \"{}\", not: {}", phrase, tutti_last_error()));
    }
  }
}

ConfigPointer make_config(const Settings& settings) {
  tutti_config* config = nullptr;
  RANK_OK(tutti_config_create(&config));
  for (const auto& [key, value] : settings) {
    RANK_OK(tutti_config_set(config, key.c_str(), value.c_str()));
  }
  return {config, tutti_config_destroy};
}

Descriptor::Descriptor(int number, const char* origin) : number_(checked(number, origin)) {}

Descriptor::Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  std::swap(number_, other.number_);
  return *this;
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

ReservedPort::ReservedPort() : socket_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket") {
  const int yes = 1;
  checked(setsockopt(socket_.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes), "setsockopt");
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t length = sizeof address;
  checked(bind(socket_.get(), reinterpret_cast<sockaddr*>(&address), length), "bind");
  checked(getsockname(socket_.get(), reinterpret_cast<sockaddr*>(&address), &length),
          "getsockname");
  number_ = ntohs(address.sin_port);
}

tutti_status Rank::init() { return tutti_comm_init(make_config(settings).get(), &comm); }

tutti_status Rank::destroy() { return tutti_comm_destroy(std::exchange(comm, nullptr)); }

void Rank::signal(std::string_view key, std::string_view value) const { board.post(key, value); }

std::string Rank::await(std::string_view key, int times) const {
  while (board.count(key) < times) std::this_thread::sleep_for(poll_interval);
  return board.find(key).value_or("");
}

void Rank::meet(std::string_view key) const {
  signal(key);
  await(key, size);
}

void Rank::note(std::string_view text) const { board.set_note(rank, text); }

Job::Job(JobOptions options, const RankFunction& body)
    : options_(std::move(options)),
      body_(body),
      deadline_(std::chrono::steady_clock::now() + options_.deadline) {
  try {
    for (int rank = 0; rank < (options_.threads ? 1 : options_.size); ++rank) {
      processes_.push_back(start(rank, options_.settings));
    }
  } catch (...) {
    kill_all();
    throw;
  }
}

Job::~Job() { kill_all(); }

void Job::replace(int rank, const Settings& changes) {
  wait(rank);
  Settings settings = changes;
  settings.insert(options_.settings.begin(), options_.settings.end());
  processes_.at(rank) = start(rank, std::move(settings));
}

Job::Process Job::start(int rank, Settings settings) {
  Descriptor output(memfd_create("output", MFD_CLOEXEC), "memfd_create");
  checked(fcntl(output.get(), F_SETFL, O_APPEND), "fcntl");
  if (!options_.threads) {
    settings.insert({{"rank", std::to_string(rank)},
                     {"size", std::to_string(options_.size)},
                     {"address", port_.address()}});
  }
  std::fflush(nullptr);  // Otherwise the child would write the buffered output again.
  const pid_t parent = getpid();
  const pid_t child = checked(fork(), "fork");
  if (child == 0) {
    leave_test_process(parent, output.get());
    run_process(options_, body_, {rank, options_.size, board_, std::move(settings)});
    std::exit(EXIT_SUCCESS);  // not _exit: the library's destructors and the leak check must run
  }
  return {std::move(output), child};
}

std::string Job::output(int rank) const {
  const int file = processes_.at(index_of(rank)).output.get();
  struct stat status {};
  checked(fstat(file, &status), "fstat");
  std::string text(status.st_size, '\0');
  text.resize(checked(pread(file, text.data(), text.size(), 0), "pread"));
  return text;
}

std::string Job::await(std::string_view key, int times) {
  poll_until(fmt::format("the signal \"{}\"", key), [&] { return board_.count(key) >= times; });
  return board_.find(key).value_or("");
}

void Job::kill(int rank, int signal_number) {
  Process& process = processes_.at(index_of(rank));
  if (signal_number == SIGKILL) process.may_fail = true;
  // The pid of a reaped process may belong to another process by now.
  if (!process.end) checked(::kill(process.pid, signal_number), "kill");
}

void Job::stop(int rank) {
  kill(rank, SIGSTOP);
  await_stop(rank);
}

void Job::await_stop(int rank) {
  poll_until(fmt::format("rank {} to stop", rank), [&] {
    siginfo_t change{};
    return waitid(P_PID, pid(rank), &change, WSTOPPED | WNOHANG) == 0 && change.si_pid != 0;
  });
}

int Job::wait(int rank) {
  Process& process = processes_.at(index_of(rank));
  process.may_fail = true;
  poll_until(fmt::format("rank {} to end", rank), [&] { return process.end.has_value(); });
  return *process.end;
}

void Job::finish() {
  const auto has_ended = [](const Process& process) { return process.end.has_value(); };
  const auto has_failed = [](const Process& process) {
    return process.end.value_or(0) != 0 && !process.may_fail;
  };
  poll_until("the ranks to end", [&] {
    if (std::ranges::any_of(processes_, has_failed)) fail("a rank failed");
    return std::ranges::all_of(processes_, has_ended);
  });
}

void Job::poll_until(std::string_view goal, const std::function<bool()>& reached) {
  for (reap(); !reached(); reap()) {
    if (std::chrono::steady_clock::now() > deadline_) {
      fail(fmt::format("the deadline passed while the test waited for {}", goal));
    }
    std::this_thread::sleep_for(poll_interval);
  }
}

void Job::reap() {
  bool failed = false;
  for (int index = 0; index < std::ssize(processes_); ++index) {
    Process& process = processes_[index];
    int status = 0;
    if (process.end || checked(waitpid(process.pid, &status, WNOHANG), "waitpid") == 0) continue;
    process.end = WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
    const std::string text = output(index);
    failed |= process.end == failed_check || contains(text, "Sanitizer:") ||
              contains(text, ": runtime error: ");
  }
  if (failed) fail("a rank failed");
}

void Job::kill_all() {
  for (Process& process : processes_) {
    if (!process.end) ::kill(process.pid, SIGKILL);
  }
  for (Process& process : processes_) {
    if (!process.end) waitpid(process.pid, nullptr, 0);
    process.end = process.end.value_or(-SIGKILL);
  }
}

void Job::fail(std::string_view reason) {
  std::string report = fmt::format("{}, in a job of {} {}", reason, options_.size,
                                   options_.threads ? "threads" : "processes");
  for (const auto& [key, value] : options_.settings) report += fmt::format(" {}={}", key, value);
  for (int rank = 0; rank < options_.size; ++rank) {
    const std::string note = board_.note(rank);
    report += fmt::format("\nrank {} {}{}{}", rank, describe_end(processes_[index_of(rank)].end),
                          note.empty() ? "" : ", at: ", note);
  }
  for (int index = 0; index < std::ssize(processes_); ++index) {
    const std::string text = output(index);
    if (!text.empty()) report += fmt::format("\noutput of process {}:\n{}", index, text);
  }
  kill_all();
  throw std::runtime_error(report);
}

}  // namespace tutti::testing
