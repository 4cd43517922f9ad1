// Starts a host's ranks, sends their output and exit statuses to the launcher, and ends them.
#include "tools/run/agent.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <pty.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <list>
#include <map>
#include <set>
#include <sstream>

#include "tools/run/address.hpp"
#include "tools/run/cores.hpp"
#include "tools/run/environment.hpp"
#include "tools/run/process.hpp"

namespace tutti::run {
namespace {

using namespace std::chrono_literals;

constexpr size_t max_line_bytes = 1 << 20;  // a longer one is sent in pieces
constexpr size_t output_window = 1 << 19;   // the bytes of a stream that may be on their way
constexpr size_t stdio_block = 4096;        // what C's stdio writes to a pipe at a time
constexpr auto prompt_delay = 200ms;        // an unfinished line shows after this
constexpr auto kill_delay = 1s;             // from SIGTERM to SIGKILL
constexpr auto straggler_delay = 500ms;     // for a rank's children, such as tee, to finish writing

// A C program flushes each line only if its stdout is a terminal, and a progress bar asks for the
// terminal's width.
Pipe make_output(const std::optional<winsize>& terminal) {
  int master = -1, slave = -1;
  if (!terminal || openpty(&master, &slave, nullptr, nullptr, &*terminal) < 0) return make_pipe();
  termios modes{};
  tcgetattr(slave, &modes);
  cfmakeraw(&modes);
  tcsetattr(slave, TCSANOW, &modes);
  for (const int end : {master, slave}) fcntl(end, F_SETFD, FD_CLOEXEC);
  return {Descriptor(master), Descriptor(slave)};
}

// Opens a pipe for both reading and writing, so that a read never sees the end of the file.
Descriptor make_report_pipe() {
  const Pipe pipe = make_pipe();
  const std::string path = fmt::format("/proc/self/fd/{}", pipe.reader.get());
  return Descriptor(check(open(path.c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC), path));
}

// As under torchrun, a Python script needs no interpreter before its name.
bool needs_python(const std::string& program) {
  return program.ends_with(".py") && std::filesystem::is_regular_file(program) &&
         (program.find('/') == std::string::npos || access(program.c_str(), X_OK) != 0);
}

struct Output {
  int rank;
  int number;
  Descriptor reader;
  std::string unfinished;
  Deadline show_at = never;
};

// One rank of this host. The slot outlives the rank's process, which may be replaced.
struct RankSlot {
  int rank;
  // The library writes here once the rank has joined the job, and a replacement reads it.
  Descriptor contacts;
  int restarts = 0;

  // These belong to the current process. See lib/membership/launcher_reports.hpp for the reports.
  Descriptor reports;
  std::set<std::string> names;
  bool left_out = false;

  bool has_joined() const {
    return left_out || (contacts && lseek(contacts.get(), 0, SEEK_END) > 0);
  }
};

class Agent {
 public:
  Agent(MessageStream messages, Location location)
      : messages_(std::move(messages)), location_(location) {}

  void run() {
    messages_.send({Kind::hello, 0, 0, location_ == Location::remote ? address_seen_by_ssh() : ""});
    try {
      while (messages_.is_open() && !ranks_have_ended()) poll_once();
    } catch (const CannotRun& error) {
      messages_.send({Kind::error, 0, error.status(), error.what()});
    } catch (const std::exception& error) {
      messages_.send({Kind::error, 0, 1, error.what()});
    }
    kill_descendants();
    running_.clear();
    started_ = true;
    kill_at_ = terminate_at_ = stragglers_until_ = never;
    for (Output& output : outputs_) {
      while (relay(output)) continue;
      send_output(output, output.unfinished.size());
      output.reader = Descriptor();
    }
    messages_.send({Kind::done});
    while (messages_.is_open() && !messages_.is_flushed()) poll_once();
  }

 private:
  bool ranks_have_ended() {
    if (!started_ || !running_.empty()) return false;
    stragglers_until_ = std::min(stragglers_until_, Clock::now() + straggler_delay);
    return std::ranges::none_of(outputs_, [](const Output& s) { return bool(s.reader); }) ||
           (Clock::now() >= stragglers_until_ && !is_any_stalled());
  }

  bool is_stalled(int stream) const { return unacknowledged_[stream] > output_window; }
  bool is_any_stalled() const { return is_stalled(STDOUT_FILENO) || is_stalled(STDERR_FILENO); }

  void poll_once() {
    Poller poller;
    outputs_.remove_if([](const Output& output) { return !output.reader; });
    poller.watch(signals_.get(), POLLIN, [this] { take_signals(); });
    if (!input_.empty()) poller.watch(input_writer_.get(), POLLOUT, [this] { feed_input(); });
    for (RankSlot& slot : slots_) {
      if (slot.reports) poller.watch(slot.reports.get(), POLLIN, [&] { take_reports(slot); });
    }
    Deadline deadline = std::min(terminate_at_, kill_at_);
    if (!is_any_stalled()) deadline = std::min(deadline, stragglers_until_);
    for (Output& output : outputs_) {
      if (is_stalled(output.number)) continue;
      // A line's end may have been waiting in the pipe while the stream was stalled.
      if (Clock::now() >= output.show_at) relay(output);
      if (Clock::now() >= output.show_at) send_output(output, output.unfinished.size());
      deadline = std::min(deadline, output.show_at);
      poller.watch(output.reader.get(), POLLIN, [&] { relay(output); });
    }
    messages_.watch(poller, [this](const Message& message) { on_message(message); });
    poller.wait_until(std::min(deadline, messages_.next_heartbeat()));

    if (Clock::now() >= terminate_at_) {
      signal_ranks(SIGTERM);
      terminate_at_ = never;
      kill_at_ = std::min(kill_at_, Clock::now() + kill_delay);
    }
    if (Clock::now() >= kill_at_) {
      signal_ranks(SIGKILL);
      kill_at_ = never;
    }
  }

  void on_message(const Message& message) {
    switch (message.kind) {
      case Kind::argument:
        return command_.push_back(message.text);
      case Kind::variable:
        return set_variable(message.text);
      case Kind::directory:
        check(chdir(message.text.c_str()), fmt::format("cannot enter '{}'", message.text));
        return set_variable("PWD=" + message.text);
      case Kind::rank:
        return slots_.push_back({message.rank});
      case Kind::host:
        return set_variable(fmt::format("GROUP_RANK={}", message.rank));
      case Kind::terminal: {
        winsize& size = terminals_.at(message.value).emplace();
        std::istringstream(message.text) >> size.ws_row >> size.ws_col;
        return;
      }
      case Kind::silence:
        return messages_.allow_silence(message.value);
      case Kind::restarts:
        restarts_ = message.value;
        return;
      case Kind::reserve:
        ports_ = {reserve_port(), reserve_port()};
        return messages_.send(
            {Kind::reserved, ports_[1].port, ports_[0].port, address_towards(message.text)});
      case Kind::start:
        return start(Binding::decode(message.text));
      case Kind::output_taken:
        unacknowledged_.at(message.value) -= message.rank;
        return;
      case Kind::input:
        if (message.text.empty()) input_writer_ = Descriptor();
        if (input_writer_) input_ += message.text;
        return;
      case Kind::signal:
        return signal_ranks(message.value);
      case Kind::left_out:
        return end_left_out(message.text);
      case Kind::end:
        return end_after(std::chrono::milliseconds(message.value));
      default:
        throw std::runtime_error("the launcher sent a message that is meant for a launcher");
    }
  }

  static void set_variable(const std::string& assignment) {
    const size_t equals = assignment.find('=');
    const std::string name = assignment.substr(0, equals);
    check(setenv(name.c_str(), assignment.substr(equals + 1).c_str(), 1), "cannot set " + name);
  }

  void start(const Binding& binding) {
    if (std::exchange(started_, true)) return;
    if (command_.empty()) throw std::runtime_error("the launcher named no program");
    if (needs_python(command_[0])) command_.insert(command_.begin(), "python3");
    cores_.emplace(binding, slots_.size());
    // Left to themselves, OpenMP and BLAS start a thread for each CPU in every rank.
    sets_threads_ = slots_.size() > 1 && variable("OMP_NUM_THREADS").empty();
    set_variable(fmt::format("LOCAL_WORLD_SIZE={}", slots_.size()));
    setenv("PYTHONUNBUFFERED", "1", 0);
    // tutti's own programs are found even where ssh gives a bare PATH.
    const char* path = std::getenv("PATH");
    set_variable(
        fmt::format("PATH={}:{}", path != nullptr ? path : "/usr/bin:/bin",
                    std::filesystem::read_symlink("/proc/self/exe").parent_path().string()));

    // The agent needs two descriptors for each rank, and the ranks keep the user's limit.
    getrlimit(RLIMIT_NOFILE, &given_limit_);
    const rlimit raised{given_limit_.rlim_max, given_limit_.rlim_max};
    setrlimit(RLIMIT_NOFILE, &raised);

    for (size_t index = 0; index < slots_.size(); ++index) {
      if (binding.report) {
        messages_.send({Kind::bound, slots_[index].rank, 0, cores_->describe(index)});
      }
      start_rank(index);
    }
  }

  void start_rank(size_t index) {
    RankSlot& slot = slots_[index];
    const int rank = slot.rank;
    if (restarts_) {
      if (!slot.contacts)
        slot.contacts = Descriptor(check(memfd_create("contacts", MFD_CLOEXEC), "memfd_create"));
      set_variable(fmt::format("TUTTI_CONTACTS=/proc/{}/fd/{}", getpid(), slot.contacts.get()));
      slot.reports = make_report_pipe();
      slot.names.clear();
      slot.left_out = false;
      set_variable(fmt::format("TUTTIRUN_REPORTS=/proc/{}/fd/{}", getpid(), slot.reports.get()));
      set_variable(fmt::format("TUTTI_REJOIN={:d}", slot.restarts > 0));
    }
    const Descriptor nothing(check(open("/dev/null", O_RDONLY | O_CLOEXEC), "/dev/null"));
    Pipe in, out = make_output(terminals_[STDOUT_FILENO]),
             err = make_output(terminals_[STDERR_FILENO]);
    int input = rank == 0 ? STDIN_FILENO : nothing.get();
    if (rank == 0 && location_ == Location::remote) {
      in = make_pipe();
      input = in.reader.get();
      input_writer_ = std::move(in.writer);
      make_nonblocking(input_writer_);
    }
    for (const char* name : {"TUTTI_RANK", "RANK", "ROLE_RANK"}) {
      set_variable(fmt::format("{}={}", name, rank));
    }
    set_variable(fmt::format("LOCAL_RANK={}", index));
    set_variable(fmt::format("TORCHELASTIC_RESTART_COUNT={}", slot.restarts));
    if (sets_threads_) set_variable(fmt::format("OMP_NUM_THREADS={}", cores_->threads(index)));
    const pid_t pid = spawn(command_, {input, out.writer.get(), err.writer.get()}, [&] {
      setpgid(0, 0);  // so that a signal reaches a wrapper script's children too
      setrlimit(RLIMIT_NOFILE, &given_limit_);
      cores_->bind(index);
    });
    running_[pid] = index;
    make_nonblocking(out.reader);
    make_nonblocking(err.reader);
    outputs_.push_back({rank, STDOUT_FILENO, std::move(out.reader)});
    outputs_.push_back({rank, STDERR_FILENO, std::move(err.reader)});
  }

  // Forwards a rank's output, and returns whether there was any.
  bool relay(Output& output) {
    if (!output.reader) return false;
    const std::optional<std::string> bytes = read_some(output.reader.get());
    if (!bytes) {
      output.reader = Descriptor();
      send_output(output, output.unfinished.size());
      return false;
    }
    output.unfinished += *bytes;
    if (bytes->find('\n') != std::string::npos) {
      send_output(output, output.unfinished.rfind('\n') + 1);
    } else if (output.unfinished.size() > max_line_bytes) {
      send_output(output, output.unfinished.size());
    }
    if (bytes->empty()) return false;
    // A full buffer of stdio ends anywhere in a line, and the program does not mean that to show.
    const bool is_cut =
        bytes->size() % stdio_block == 0 && output.unfinished.find('\r') == std::string::npos;
    output.show_at = output.unfinished.empty() || is_cut
                         ? never
                         : std::min(output.show_at, Clock::now() + prompt_delay);
    return true;
  }

  void send_output(Output& output, size_t size) {
    if (size == 0) return;
    messages_.send({Kind::output, output.rank, output.number, output.unfinished.substr(0, size)});
    unacknowledged_[output.number] += size;
    output.unfinished.erase(0, size);
    output.show_at = never;
  }

  void feed_input() {
    if (!write_some(input_writer_.get(), input_)) {
      input_.clear();  // rank 0 closed its stdin, so no more is asked for
    } else if (input_.empty()) {
      messages_.send({Kind::input_taken});
    }
  }

  // Each line is written at once, and one read empties the pipe, so no line is ever cut.
  void take_reports(RankSlot& slot) {
    std::istringstream lines(read_some(slot.reports.get()).value_or(""));
    for (std::string kind, name; lines >> kind >> name;) {
      if (kind == "self") slot.names.insert(name);
      if (kind == "left-out") messages_.send({Kind::left_out, 0, 0, name});
    }
  }

  // The process has been silent and may be stopped, so only SIGKILL is sure to end it.
  void end_left_out(const std::string& name) {
    for (const auto& [pid, index] : running_) {
      RankSlot& slot = slots_[index];
      if (!slot.names.contains(name) || std::exchange(slot.left_out, true)) continue;
      messages_.send({Kind::killing, slot.rank});
      signal_rank(pid, SIGKILL);
    }
  }

  void take_signals() {
    while (const auto info = next_signal(signals_)) {
      if (info->ssi_signo != SIGCHLD) {
        signal_ranks(info->ssi_signo);  // as when a batch system signals every process of a job
        continue;
      }
      // Of several deaths, the signal names the first, which is the likely cause of the others.
      reap(info->ssi_pid);
      while (reap(-1)) continue;
    }
  }

  bool reap(pid_t which) {
    int status = 0;
    const pid_t pid = waitpid(which, &status, WNOHANG);
    if (const auto index = running_.extract(pid)) note_exit(index.mapped(), status);
    return pid > 0;
  }

  void note_exit(size_t index, int status) {
    RankSlot& slot = slots_[index];
    for (Output& output : outputs_) {
      if (output.rank != slot.rank) continue;
      // The rank's last words come before its exit status.
      relay(output);
      if (status != 0) send_output(output, output.unfinished.size());
    }
    if (slot.reports) take_reports(slot);
    if (status == 0 || ending_ || !slot.has_joined()) {
      return messages_.send({Kind::exited, slot.rank, status});
    }
    if (slot.restarts >= restarts_) return messages_.send({Kind::lost, slot.rank, status});
    messages_.send({Kind::replaced, slot.rank, status});
    ++slot.restarts;
    start_rank(index);
  }

  static void signal_rank(pid_t pid, int signal) { kill(getpgid(pid) == pid ? -pid : pid, signal); }

  void signal_ranks(int signal) const {
    for (const auto& [pid, index] : running_) signal_rank(pid, signal);
  }

  void end_after(Clock::duration delay) {
    started_ = ending_ = true;  // ranks that have not started never will
    terminate_at_ = std::min(terminate_at_, Clock::now() + delay);
  }

  MessageStream messages_;
  const Location location_;
  const Descriptor signals_ = catch_signals(std::array{SIGCHLD, SIGHUP, SIGINT, SIGTERM});

  std::vector<std::string> command_;
  std::vector<RankSlot> slots_;
  std::optional<int> restarts_;
  std::array<std::optional<winsize>, 3> terminals_;  // by stream
  std::array<Reservation, 2> ports_;                 // for tutti, and for PyTorch's store

  bool started_ = false, ending_ = false, sets_threads_ = false;
  std::optional<Cores> cores_;
  rlimit given_limit_{};
  std::map<pid_t, size_t> running_;  // the slot of each process
  std::list<Output> outputs_;
  std::array<size_t, 3> unacknowledged_{};  // by stream
  Descriptor input_writer_;
  std::string input_;
  Deadline terminate_at_ = never, kill_at_ = never, stragglers_until_ = never;
};

}  // namespace

void run_agent(MessageStream messages, Location location) {
  // In a session and under a name of its own, the agent outlives signals aimed at the launcher,
  // and the ranks get the terminal's signals once, through the launcher.
  setsid();
  prctl(PR_SET_PDEATHSIG, 0);
  prctl(PR_SET_NAME, "tutti-agent");
  adopt_orphans();
  Agent(std::move(messages), location).run();
}

}  // namespace tutti::run
