#include "tests/chaos/supervisor.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <system_error>

#include "tests/chaos/checks.hpp"
#include "tests/chaos/program.hpp"
#include "tests/support/hosts.hpp"

namespace tutti::testing::chaos {
namespace {

constexpr double poll_seconds = 0.025;
constexpr int max_repeats = 2;
constexpr size_t reported_findings = 6;
constexpr size_t reported_events = 80;
constexpr size_t reported_log_bytes = 4000;

class Supervisor {
 public:
  explicit Supervisor(const Scenario& scenario)
      : scenario_(scenario),
        memory_(map_shared(sizeof(SharedState))),
        shared_(*new (memory_.get()) SharedState) {
    if (scenario.hosts > 0) hosts_.emplace(scenario.hosts);
  }

  Findings run() {
    origin_ = now();
    for (int rank = 0; rank < scenario_.size; ++rank) {
      start(rank, hosts_ ? rank % scenario_.hosts : 0, false);
    }
    std::vector<std::string> errors;
    while (reap(errors) && errors.empty()) {
      if (is_stuck()) errors.emplace_back("a wait does not end");
      for (size_t index = 0; index < scenario_.faults.size(); ++index) advance_fault(index);
      if (scenario_.replaces) replace_lost_ranks();
      shared_.supervisor.wait_for(poll_seconds);
    }
    for (const Process& process : processes_) {
      if (process.has_ended) continue;
      kill(process.pid, SIGKILL);
      waitpid(process.pid, nullptr, 0);
    }
    if (!errors.empty()) return {.safety = errors};
    return check_journals(scenario_, shared_, origin_);
  }

  // A probe needs a few time slices at each end, so one stall of a fraction of `silence` may make a
  // healthy rank look silent. An init or an exchange needs dozens of time slices, so a much shorter
  // stall may explain its timeout.
  bool may_be_due_to_load(const Findings& findings) const {
    return longest_stall() > scenario_.silence / (findings.has_short_timeout ? 30 : 4);
  }

  void count(RunResult& result) const {
    for (size_t index = 0; index < scenario_.faults.size(); ++index) {
      const Injection& injection = shared_.injections.at(index);
      result.injected_in.at(index) =
          injection.time != 0 ? std::optional<Phase>(injection.phase) : std::nullopt;
    }
    result.shrinks = result.rejoins = 0;
    for (const Journal& journal : journals()) {
      for (const Event& event : journal.events()) {
        result.shrinks += event.phase == Phase::shrink && event.succeeded();
        result.rejoins += event.phase == Phase::rejoin && event.succeeded();
      }
    }
  }

  std::string report(std::vector<std::string> findings) const {
    findings.resize(std::min(findings.size(), reported_findings));
    std::string text;
    for (const std::string& finding : findings) text += finding + "\n";
    text += fmt::format("{}\nlongest stall {:.3f} s\n", scenario_.describe(), longest_stall());
    for (size_t index = 0; index < scenario_.faults.size(); ++index) {
      const Injection& injection = shared_.injections.at(index);
      if (injection.time == 0) continue;
      text +=
          fmt::format("{} of process {} at {:.4f}, in {}", name_of(scenario_.faults[index].kind),
                      injection.process.load(), injection.time - origin_, name_of(injection.phase));
      text +=
          injection.ended == 0 ? "\n" : fmt::format(", until {:.4f}\n", injection.ended - origin_);
    }
    for (size_t index = 0; index < processes_.size(); ++index) {
      const Journal& journal = shared_.journals.at(index);
      text += fmt::format("process {} (rank {}, host {}, pid {}):\n", index, journal.rank,
                          journal.host, journal.pid);
      const std::span<const Event> events = journal.events();
      for (const Event& event : events.last(std::min(events.size(), reported_events))) {
        text += fmt::format("  {}\n", describe(event, origin_));
      }
      if (journal.left != 0) text += fmt::format("  left at {:.4f}\n", journal.left - origin_);
      text += log_of(processes_[index]);
    }
    return text;
  }

 private:
  struct Process {
    Descriptor log;
    pid_t pid;
    bool is_stopped = false;
    bool has_ended = false;
  };

  std::span<const Journal> journals() const {
    return std::span(shared_.journals).first(processes_.size());
  }

  void start(int rank, int host, bool rejoins) {
    const int index = shared_.processes++;
    Journal& journal = shared_.journals.at(index);
    journal.rank = rank;
    journal.host = host;
    journal.rejoins = rejoins;
    Settings settings = scenario_.settings(rank);
    // Other runs go on at the same time, and may be given the ports that this one's dead ranks had.
    settings["secret"] = fmt::format("chaos {} {}", getpid(), origin_);
    if (rejoins) {
      settings["rejoin"] = "1";
      settings["ticket"] = tickets_for(rank);
    } else {
      settings["address"] = hosts_ ? Hosts::ipv4(0) + ":29500" : port_.address();
    }

    Descriptor log(memfd_create("log", MFD_CLOEXEC), "memfd_create");
    fcntl(log.get(), F_SETFL, O_APPEND);
    const pid_t pid = fork_child();
    if (pid == 0) become_rank(index, log.get(), settings);
    journal.pid = pid;
    processes_.push_back({std::move(log), pid});
  }

  [[noreturn]] void become_rank(int index, int log, const Settings& settings) noexcept {
    dup2(log, STDOUT_FILENO);
    dup2(log, STDERR_FILENO);
    if (hosts_) hosts_->enter(shared_.journals.at(index).host);
    closefrom(3);
    run_program(scenario_, shared_, index, settings);
    std::exit(EXIT_SUCCESS);
  }

  std::string tickets_for(int rank) const {
    std::string tickets;
    for (const Journal& journal : journals()) {
      if (journal.rank == rank || journal.init_ended == 0 || journal.ticket[0] == 0) continue;
      tickets += fmt::format("{}{}", tickets.empty() ? "" : " ", journal.ticket.data());
    }
    return tickets;
  }

  bool was_killed(int process) const {
    for (size_t index = 0; index < scenario_.faults.size(); ++index) {
      const Injection& injection = shared_.injections.at(index);
      if (scenario_.faults[index].kind == FaultKind::kill && injection.time != 0 &&
          injection.process == process) {
        return true;
      }
    }
    return false;
  }

  // Returns whether any process is left, or is about to be started.
  bool reap(std::vector<std::string>& errors) {
    for (int index = 0; index < std::ssize(processes_); ++index) {
      Process& process = processes_[index];
      int status = 0;
      if (process.has_ended || waitpid(process.pid, &status, WNOHANG | WUNTRACED) <= 0) continue;
      process.is_stopped = WIFSTOPPED(status);
      process.has_ended = !process.is_stopped;
      // Survivors do not wait for a replacement that is dead or stopped.
      if (index >= scenario_.size) shared_.settled |= 1U << shared_.journals.at(index).rank;
      if (WIFEXITED(status) && WEXITSTATUS(status) != 0) {
        errors.push_back(fmt::format("process {} failed a check; see its log", index));
      } else if (WIFSIGNALED(status) && !(WTERMSIG(status) == SIGKILL && was_killed(index))) {
        errors.push_back(fmt::format("process {} crashed: {}", index, strsignal(WTERMSIG(status))));
      }
    }
    return !std::ranges::all_of(processes_, &Process::has_ended);
  }

  // tutti ends every wait by its timeout. Time in which this process did not run is not counted.
  bool is_stuck() {
    int events = 0;
    for (const Journal& journal : journals()) events += journal.count;
    if (std::exchange(events_, events) != events) idle_polls_ = 0;
    return ++idle_polls_ * poll_seconds > 2 * scenario_.timeout();
  }

  void advance_fault(size_t index) {
    using enum FaultKind;
    const Fault& fault = scenario_.faults[index];
    Injection& injection = shared_.injections.at(index);
    if (injection.time == 0 || injection.ended != 0) return;
    const bool others_ended = std::ranges::all_of(
        processes_, [](const Process& process) { return process.has_ended || process.is_stopped; });
    const bool is_over =
        others_ended ||
        (fault.until == Until::duration && now() > injection.time + fault.duration) ||
        (fault.until == Until::others_go_on && shared_.went_on > injection.time);

    if (fault.kind == stop || fault.kind == pause) {
      Process& victim = processes_.at(injection.process);
      if (!victim.is_stopped || !is_over) return;
      victim.is_stopped = false;
      injection.ended = now();
      ::kill(victim.pid, SIGCONT);
    } else if (fault.kind == cut || fault.kind == outage) {
      const int host = shared_.journals.at(injection.process).host;
      if (!std::exchange(has_cut_, true)) {
        hosts_->cut(host);
      } else if (is_over) {
        hosts_->mend(host);
        injection.ended = now();
      }
    }
  }

  // A killed rank is restarted at once. Any other lost rank is restarted once the job has continued
  // without it.
  void replace_lost_ranks() {
    const auto is_in_init = [&](int index) { return shared_.journals.at(index).init_ended == 0; };
    bool has_begun = true;
    for (int rank = 0; rank < scenario_.size; ++rank) {
      has_begun &= processes_[rank].has_ended || processes_[rank].is_stopped || !is_in_init(rank);
    }
    for (int rank = 0; rank < scenario_.size; ++rank) {
      if (std::ranges::count(journals(), rank, &Journal::rank) > 1) continue;
      const bool is_dead = processes_[rank].has_ended && was_killed(rank);
      const Journal& journal = shared_.journals.at(rank);
      if (scenario_.breaks_init()) {
        if (is_dead && journal.count <= 1 && !journal.slots[0].succeeded())
          start(rank, journal.host, false);
      } else if (has_begun && (is_dead || (shared_.lost >> rank & 1) != 0)) {
        if (tickets_for(rank).empty()) {
          shared_.settled |= 1U << rank;
        } else {
          start(rank, shared_.survivors_host, true);
        }
      }
    }
  }

  double longest_stall() const {
    double longest = 0;
    for (const Journal& journal : journals())
      longest = std::max<double>(longest, journal.longest_stall);
    // Load also stretches an outage, which lasts until the command that ends it gets to run.
    if (const Injection& injection = shared_.injections[0];
        scenario_.has(FaultKind::outage) && injection.time != 0) {
      longest = std::max(longest,
                         (injection.ended != 0 ? injection.ended.load() : now()) - injection.time);
    }
    return longest;
  }

  static std::string log_of(const Process& process) {
    const off_t size = lseek(process.log.get(), 0, SEEK_END);
    std::string text(std::min<size_t>(size, reported_log_bytes), '\0');
    const off_t start = size - std::ssize(text);
    text.resize(std::max<ssize_t>(0, pread(process.log.get(), text.data(), text.size(), start)));
    return text;
  }

  const Scenario& scenario_;
  std::shared_ptr<void> memory_;
  SharedState& shared_;
  ReservedPort port_;
  std::optional<Hosts> hosts_;
  std::vector<Process> processes_;
  double origin_ = 0;
  bool has_cut_ = false;
  int events_ = 0;
  int idle_polls_ = 0;
};

// Returns a report of what went wrong, or an empty string.
std::string supervise(uint64_t seed, RunResult& result) {
  for (double slowdown = 1;; slowdown *= 2, ++result.repeats) {
    const Scenario scenario(seed, slowdown);
    Supervisor supervisor(scenario);
    const Findings findings = supervisor.run();
    supervisor.count(result);
    if (!findings.safety.empty()) return supervisor.report(findings.safety);
    if (findings.liveness.empty()) return {};
    if (!supervisor.may_be_due_to_load(findings)) return supervisor.report(findings.liveness);
    result.too_loaded = result.repeats == max_repeats;
    if (result.too_loaded) return {};
  }
}

}  // namespace

void perform_run(uint64_t seed, RunResult& result) {
  std::string report;
  try {
    report = supervise(seed, result);
  } catch (const std::exception& error) {
    report = fmt::format("the supervisor failed: {}", error.what());
  }
  report.copy(result.report.data(), result.report.size() - 1);
}

pid_t fork_child() {
  std::fflush(nullptr);  // Otherwise the child would write the buffered output again.
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) throw std::system_error(errno, std::generic_category(), "fork");
  if (child > 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(EXIT_FAILURE);
  // Catch2 has handlers for the fatal signals, and a test runner may ignore SIGPIPE.
  for (const int number : {SIGINT, SIGILL, SIGFPE, SIGSEGV, SIGTERM, SIGABRT, SIGPIPE}) {
    std::signal(number, SIG_DFL);
  }
  return 0;
}

}  // namespace tutti::testing::chaos
