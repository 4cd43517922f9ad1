// The course of a job: every agent says hello, rank 0's reserves the ports, and then all start.
#include "tools/run/launcher.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/ioctl.h>
#include <sys/random.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <filesystem>

#include "tools/run/connect.hpp"
#include "tools/run/console.hpp"
#include "tools/run/process.hpp"

namespace tutti::run {
namespace {

using namespace std::chrono_literals;

// How long after the grace period an agent may take to kill its ranks and report it.
constexpr auto agent_delay = 4s;
// How long hosts may take to answer before the user is told which are missing.
constexpr auto slow_host_delay = 10s;

// The status of a job that outruns --timeout, as under Open MPI's mpirun.
constexpr int timeout_status = ETIMEDOUT;

std::string random_hex() {
  std::array<uint64_t, 2> bits{};
  check(getentropy(bits.data(), sizeof bits), "cannot make a secret");
  return fmt::format("{:016x}{:016x}", bits[0], bits[1]);
}

Descriptor catch_job_signals() {
  std::vector signals{SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGTSTP};
  struct sigaction hangup = {};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) signals.push_back(SIGHUP);  // nohup keeps its meaning
  // A shell starts a background job with these ignored, and ranks would inherit that.
  for (const int signal : {SIGINT, SIGQUIT}) std::signal(signal, SIG_DFL);
  return catch_signals(signals);
}

// Reading a terminal from the background would stop the launcher.
bool may_read_stdin() {
  const pid_t foreground = tcgetpgrp(STDIN_FILENO);
  return foreground < 0 || foreground == getpgrp();
}

// On a terminal ssh may be waiting for a password, and the user can end a wait with Ctrl-C.
bool has_terminal() { return bool(Descriptor(open("/dev/tty", O_RDONLY | O_CLOEXEC))); }

struct AgentHandle {
  const Host& host;
  Connection connection;
  std::optional<std::string> address;  // from its hello
  bool finished = false;
  std::array<int, 3> unacknowledged{};  // the bytes of output, by stream

  bool is_remote() const { return connection.location == Location::remote; }
  void send(const Message& message) { connection.messages.send(message); }
  std::string bare_name() const { return host.name.substr(host.name.rfind('@') + 1); }
  std::string host_suffix() const { return is_remote() ? " on " + host.name : ""; }

  // Returns the wait status of the agent or of ssh. An agent ends once its stream has closed.
  int disconnect(bool kill_ssh) {
    const pid_t pid = std::exchange(connection.pid, 0);
    if (pid == 0) return 0;
    connection.messages.close();
    if (kill_ssh && is_remote()) kill(pid, SIGKILL);
    const int wait_status = reap_within(pid, agent_delay);
    if (!is_remote()) kill_descendants(pid);  // what an agent that was killed leaves behind
    return wait_status;
  }
};

class Launcher {
 public:
  explicit Launcher(const Job& job) : job_(job), console_(job.tag) {}
  ~Launcher() {
    // Slurm would record the step of an srun that is killed as cancelled.
    for (AgentHandle& agent : agents_) agent.disconnect(!job_.uses_srun || !started_);
  }

  int run() {
    agents_.reserve(job_.hosts.size());
    for (const Host& host : job_.hosts) {
      agents_.push_back({host, connect_to(host, job_)});
      send_job(agents_.back());
      if (agents_.back().is_remote() && !has_terminal()) {
        agents_.back().connection.messages.allow_silence(job_.silence + slow_host_delay.count());
      }
    }
    while (!have_all_finished() || !console_.is_flushed()) {
      poll_once();
      if (Clock::now() >= give_up_at_) return status_.value_or(128 + stop_signal_);
    }
    return status_.value_or(loss_status_);
  }

 private:
  bool have_all_finished() const { return std::ranges::all_of(agents_, &AgentHandle::finished); }
  std::string_view remote_shell() const { return job_.uses_srun ? "srun" : "ssh"; }

  void send_job(AgentHandle& agent) {
    for (const std::string& word : job_.command) agent.send({Kind::argument, 0, 0, word});
    agent.send({Kind::host, int(&agent - agents_.data())});
    for (const int rank : agent.host.ranks) agent.send({Kind::rank, rank});
    if (job_.restarts) agent.send({Kind::restarts, 0, *job_.restarts});
    for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
      if (winsize size{}; ioctl(stream, TIOCGWINSZ, &size) == 0) {
        agent.send({Kind::terminal, 0, stream, fmt::format("{} {}", size.ws_row, size.ws_col)});
      }
    }
    if (agent.is_remote() || !job_.directory.empty()) {
      const auto directory = job_.directory.empty() ? std::filesystem::current_path()
                                                    : std::filesystem::absolute(job_.directory);
      agent.send({Kind::directory, 0, 0, directory});
    }
  }

  void poll_once() {
    Poller poller;
    if (Clock::now() >= report_missing_at_) report_missing();
    poller.watch(signals_.get(), POLLIN, [this] {
      while (const auto info = next_signal(signals_)) forward_signal(info->ssi_signo);
    });
    Deadline deadline =
        std::min({console_.watch(poller), give_up_at_, report_missing_at_, time_out_at_});
    if (wants_input_ && may_read_stdin()) {
      poller.watch(STDIN_FILENO, POLLIN, [this] { forward_input(); });
    }
    bool flushed = true;
    for (AgentHandle& agent : agents_) {
      if (agent.finished) continue;
      MessageStream& messages = agent.connection.messages;
      acknowledge_output(agent);
      messages.watch(poller, [&](const Message& message) { on_message(agent, message); });
      deadline = std::min(deadline, messages.next_heartbeat());
      flushed = flushed && messages.is_flushed();
    }
    if (suspending_ && flushed) return suspend();
    poller.wait_until(deadline);

    for (AgentHandle& agent : agents_) {
      if (!agent.finished && !agent.connection.messages.is_open()) on_disconnect(agent);
    }
    if (have_all_finished()) console_.release_all();
    if (Clock::now() >= time_out_at_) time_out();
    if (const int error = console_.stdout_error(); error != 0 && !status_) {
      // A closed pipe ends the job quietly, as it ends any other program of a pipeline.
      if (error != EPIPE) console_.notice(fmt::format("stdout: {}", std::strerror(error)));
      status_ = error == EPIPE ? 128 + SIGPIPE : 1;
      end_job(0);
    }
  }

  void acknowledge_output(AgentHandle& agent) {
    for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
      if (agent.unacknowledged[stream] == 0 || console_.is_congested(stream)) continue;
      agent.send({Kind::output_taken, std::exchange(agent.unacknowledged[stream], 0), stream});
    }
  }

  void on_message(AgentHandle& agent, const Message& message) {
    switch (message.kind) {
      case Kind::hello:
        agent.address = message.text;
        allow_silence(agent, job_.silence);
        if (std::ranges::all_of(agents_, [](const AgentHandle& p) { return bool(p.address); }))
          reserve();
        return;
      case Kind::reserved:
        return start(message.text, message.value, message.rank);
      case Kind::input_taken:
        wants_input_ = true;
        return;
      case Kind::bound:
        return console_.notice(fmt::format("rank {}{} runs on CPUs: {}", message.rank,
                                           agent.host_suffix(), message.text));
      case Kind::output: {
        const int stream = message.value == STDOUT_FILENO ? STDOUT_FILENO : STDERR_FILENO;
        agent.unacknowledged[stream] += message.text.size();
        return console_.print(stream, message.rank, message.text);
      }
      case Kind::left_out:
        return send_to_all(message);
      case Kind::killing:
        return console_.notice(fmt::format("rank {}{} was silent, and the job has left it out",
                                           message.rank, agent.host_suffix()));
      case Kind::exited:
        return note_exit(agent, message.rank, message.value);
      case Kind::replaced:
        return console_.notice(describe_exit(agent, message.rank, message.value) +
                               "; it is started again");
      case Kind::lost:
        return go_on_after(shell_status(message.value),
                           describe_exit(agent, message.rank, message.value));
      case Kind::error:
        return fail(message.value,
                    agent.is_remote() ? agent.host.name + ": " + message.text : message.text);
      case Kind::done:
        agent.finished = true;
        return;
      default:
        throw std::runtime_error(agent.host.name + " sent a message that is meant for an agent");
    }
  }

  void report_missing() {
    report_missing_at_ = never;
    std::string names;
    for (const AgentHandle& agent : agents_) names += agent.address ? "" : " " + agent.host.name;
    if (!names.empty())
      console_.notice(fmt::format("still waiting for {} to reach{}", remote_shell(), names));
  }

  void reserve() {
    // The names given may be aliases that only ssh knows, so addresses that ssh has used come
    // first.
    std::string others;
    for (const AgentHandle& agent : std::span(agents_).subspan(1)) {
      if (agent.is_remote()) {
        others += (agent.address->empty() ? agent.bare_name() : *agent.address) + "\n";
      }
    }
    agents_[0].send({Kind::reserve, 0, 0, job_.address.empty() ? others : ""});
  }

  std::string address_of_rank_0(const std::string& routed) const {
    if (!job_.address.empty()) return job_.address;
    if (agents_.size() == 1) return "127.0.0.1";
    if (!routed.empty()) return routed;
    return agents_[0].address->empty() ? agents_[0].bare_name() : *agents_[0].address;
  }

  void start(const std::string& routed, int port, int store_port) {
    if (ending_) return;
    const std::string host = address_of_rank_0(routed);
    const bool is_ipv6 = host.find(':') != std::string::npos;
    const auto set = [&](std::string_view name, const auto& value) {
      send_to_all({Kind::variable, 0, 0, fmt::format("{}={}", name, value)});
    };
    set("TUTTI_SIZE", job_.size);
    set("TUTTI_ADDRESS", fmt::format("{}:{}", is_ipv6 ? "[" + host + "]" : host, port));
    set("TUTTI_SECRET", random_hex());
    // torchrun's variables. With no store in the agent, rank 0 serves one at MASTER_PORT.
    set("WORLD_SIZE", job_.size);
    set("ROLE_WORLD_SIZE", job_.size);
    set("ROLE_NAME", "default");
    set("GROUP_WORLD_SIZE", agents_.size());
    set("MASTER_ADDR", host);
    set("MASTER_PORT", store_port);
    set("TORCHELASTIC_RUN_ID", random_hex());
    set("TORCHELASTIC_MAX_RESTARTS", job_.restarts.value_or(0));
    set("TORCHELASTIC_USE_AGENT_STORE", "False");
    // The user's come last, since mpirun's command lines often choose MASTER_ADDR and MASTER_PORT.
    for (const std::string& variable : job_.variables)
      send_to_all({Kind::variable, 0, 0, variable});
    send_to_all({Kind::start, 0, 0, job_.binding.encode()});
    started_ = true;
    wants_input_ = agents_[0].is_remote();
  }

  // One piece at a time, so that a rank 0 that does not read blocks no other message.
  void forward_input() {
    const std::optional<std::string> bytes = read_some(STDIN_FILENO);
    if (bytes && bytes->empty()) return;
    agents_[0].send({Kind::input, 0, 0, bytes.value_or("")});
    wants_input_ = false;
  }

  static std::string describe_exit(const AgentHandle& agent, int rank, int wait_status) {
    return fmt::format("rank {}{} {}", rank, agent.host_suffix(), describe_end(wait_status));
  }

  void note_exit(const AgentHandle& agent, int rank, int wait_status) {
    // Once a rank has finished, there is no job left to rejoin.
    if (wait_status == 0 && job_.restarts) send_to_all({Kind::restarts, 0, 0});
    if (wait_status == 0) return;
    const std::string text = describe_exit(agent, rank, wait_status);
    // A rank that crashed can be reaped after one that failed because of it.
    if (status_ && WIFSIGNALED(wait_status) && stop_signal_ == 0 && Clock::now() < grace_until_) {
      console_.notice(text);
    }
    fail(shell_status(wait_status), text);
  }

  void on_disconnect(AgentHandle& agent) {
    agent.finished = true;
    const bool silent = agent.connection.messages.went_silent();
    const int wait_status = agent.disconnect(silent);
    const std::string cause =
        silent ? fmt::format("it was silent for {} s (see --silence)", job_.silence)
               : fmt::format("{} {}", agent.is_remote() ? remote_shell() : "its agent",
                             describe_end(wait_status));
    const int status = silent ? 1 : std::max(shell_status(wait_status), 1);
    const std::string loss = fmt::format("lost {}: {}", agent.host.name, cause);
    if (job_.restarts && started_) return go_on_after(status, loss);
    if (agent.address) return fail(status, loss);
    const std::string origin =
        job_.allocation.empty()
            ? ""
            : fmt::format(" (the host is in the {} allocation; see --hosts and --ssh)",
                          job_.allocation);
    fail(status,
         fmt::format("cannot start {} on {}: {}{}", job_.agent, agent.host.name, cause, origin));
  }

  void time_out() {
    time_out_at_ = never;
    if (have_all_finished()) return;  // only the reader of the output is late
    fail(timeout_status, fmt::format("the job has run for {} s (see --timeout)", job_.timeout));
    end_job(0);
    give_up_at_ = std::min(give_up_at_, grace_until_ + agent_delay);
  }

  void go_on_after(int status, const std::string& text) {
    if (loss_status_ == 0) loss_status_ = status;
    console_.notice(text + "; the job goes on without it");
  }

  void fail(int status, const std::string& text) {
    if (status_) return;
    status_ = status;
    console_.notice(text);
    end_job(job_.grace);
  }

  void end_job(double grace) {
    const auto delay = std::chrono::milliseconds(int(grace * 1000));
    ending_ = true;
    grace_until_ = std::min(grace_until_, Clock::now() + delay);
    send_to_all({Kind::end, 0, int(delay.count())});
    // Before the start there is nothing to wait for, least of all a host that does not answer.
    for (AgentHandle& agent : agents_) agent.finished = agent.finished || !started_;
  }

  void forward_signal(int signal) {
    if (signal == SIGUSR1 || signal == SIGUSR2) return send_to_all({Kind::signal, 0, signal});
    if (signal == SIGTSTP) {
      send_to_all({Kind::signal, 0, SIGSTOP});
      for (AgentHandle& agent : agents_) allow_silence(agent, 0);
      suspending_ = true;
      return;
    }
    // A second Ctrl-C skips the grace. Other signals often come twice, to a process and its group.
    const bool repeated = signal == SIGINT && stop_signal_ == SIGINT;
    stop_signal_ = signal;
    if (!started_ && !status_) status_ = 128 + signal;
    send_to_all({Kind::signal, 0, signal});
    end_job(repeated ? 0 : job_.grace);
    give_up_at_ = std::min(give_up_at_, grace_until_ + agent_delay);  // stdout may be stuck
  }

  void suspend() {
    suspending_ = false;
    raise(SIGSTOP);
    send_to_all({Kind::signal, 0, SIGCONT});
    for (AgentHandle& agent : agents_) allow_silence(agent, job_.silence);
  }

  static void allow_silence(AgentHandle& agent, int seconds) {
    if (!agent.is_remote() || !agent.address) return;
    agent.send({Kind::silence, 0, seconds});
    agent.connection.messages.allow_silence(seconds);
  }

  void send_to_all(const Message& message) {
    for (AgentHandle& agent : agents_) agent.send(message);
  }

  const Job& job_;
  const Descriptor signals_ = catch_job_signals();
  Console console_;
  std::vector<AgentHandle> agents_;

  bool started_ = false, ending_ = false, suspending_ = false, wants_input_ = false;
  std::optional<int> status_;  // of the first failure
  int loss_status_ = 0;        // of the first lost rank or host that was not replaced
  int stop_signal_ = 0;
  Deadline grace_until_ = never, give_up_at_ = never,
           report_missing_at_ = Clock::now() + slow_host_delay;
  Deadline time_out_at_ = job_.timeout > 0 ? Clock::now() + std::chrono::seconds(job_.timeout)
                                           : never;
};

}  // namespace

int launch(const Job& job) {
  adopt_orphans();
  return Launcher(job).run();
}

}  // namespace tutti::run
