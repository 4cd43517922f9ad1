// The course of a job: every agent says hello, rank 0's reserves a port, and then all start.
#include "tools/run/launcher.hpp"

#include <fcntl.h>
#include <fmt/core.h>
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

// How long after the grace an agent may take to kill its ranks and say so.
constexpr auto agent_delay = 4s;
// How long hosts may take to answer before the user is told which are missing.
constexpr auto patience = 10s;

std::string make_secret() {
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

struct Peer {
  const Host& host;
  Connection connection;
  std::optional<std::string> address;  // from its hello
  bool finished = false;

  bool is_remote() const { return connection.site == Site::remote; }
  void send(const Message& message) { connection.channel.send(message); }
  std::string bare_name() const { return host.name.substr(host.name.rfind('@') + 1); }
  std::string place() const { return is_remote() ? " on " + host.name : ""; }

  // Returns the wait status of the agent or of ssh. An agent ends once its channel has closed.
  int disconnect(bool kill_ssh) {
    const pid_t pid = std::exchange(connection.pid, 0);
    if (pid == 0) return 0;
    connection.channel.close();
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
    for (Peer& peer : peers_) peer.disconnect(true);
  }

  int run() {
    peers_.reserve(job_.hosts.size());
    for (const Host& host : job_.hosts) {
      peers_.push_back({host, connect_to(host, job_)});
      give_orders(peers_.back());
      if (peers_.back().is_remote() && !has_terminal()) {
        peers_.back().connection.channel.allow_silence(job_.silence + patience.count());
      }
    }
    while (!std::ranges::all_of(peers_, &Peer::finished) || !console_.is_flushed()) {
      turn();
      if (Clock::now() >= give_up_at_) return status_.value_or(128 + stop_signal_);
    }
    return status_.value_or(loss_status_);
  }

 private:
  void give_orders(Peer& peer) {
    for (const std::string& word : job_.command) peer.send({Kind::argument, 0, 0, word});
    for (const std::string& variable : job_.variables) peer.send({Kind::variable, 0, 0, variable});
    for (const int rank : peer.host.ranks) peer.send({Kind::rank, rank});
    if (job_.restarts) peer.send({Kind::restarts, 0, *job_.restarts});
    if (isatty(STDOUT_FILENO) != 0) peer.send({Kind::terminal});
    if (peer.is_remote() || !job_.directory.empty()) {
      const auto directory = job_.directory.empty() ? std::filesystem::current_path()
                                                    : std::filesystem::absolute(job_.directory);
      peer.send({Kind::directory, 0, 0, directory});
    }
  }

  void turn() {
    Poller poller;
    if (Clock::now() >= name_missing_at_) name_missing();
    Deadline deadline = std::min(give_up_at_, name_missing_at_);
    poller.watch(signals_.get(), POLLIN, [this] {
      while (const auto info = next_signal(signals_)) pass_on(info->ssi_signo);
    });
    console_.watch(poller);
    if (wants_input_ && may_read_stdin()) {
      poller.watch(STDIN_FILENO, POLLIN, [this] { forward_input(); });
    }
    bool flushed = true;
    for (Peer& peer : peers_) {
      if (peer.finished) continue;
      Channel& channel = peer.connection.channel;
      channel.watch(poller, !console_.is_congested(),
                    [&](const Message& message) { hear(peer, message); });
      deadline = std::min(deadline, channel.next_heartbeat());
      flushed = flushed && channel.is_flushed();
    }
    if (suspending_ && flushed) return suspend();
    poller.wait_until(deadline);

    for (Peer& peer : peers_) {
      if (!peer.finished && !peer.connection.channel.is_open()) lose(peer);
    }
    if (const int error = console_.stdout_error(); error != 0 && !status_) {
      // A closed pipe ends the job quietly, as it ends any other program of a pipeline.
      if (error != EPIPE) console_.notice(fmt::format("stdout: {}", std::strerror(error)));
      status_ = error == EPIPE ? 128 + SIGPIPE : 1;
      end_job(0);
    }
  }

  void hear(Peer& peer, const Message& message) {
    switch (message.kind) {
      case Kind::hello:
        peer.address = message.text;
        allow_silence(peer, job_.silence);
        if (std::ranges::all_of(peers_, [](const Peer& p) { return bool(p.address); })) reserve();
        return;
      case Kind::reserved:
        return start(message.text, message.value);
      case Kind::input_taken:
        wants_input_ = true;
        return;
      case Kind::output:
        return console_.print(message.value == STDOUT_FILENO ? STDOUT_FILENO : STDERR_FILENO,
                              message.rank, message.text);
      case Kind::left_out:
        return tell_all(message);
      case Kind::killing:
        return console_.notice(fmt::format("rank {}{} was silent, and the job has left it out",
                                           message.rank, peer.place()));
      case Kind::exited:
        return note_exit(peer, message.rank, message.value);
      case Kind::replaced:
        return console_.notice(describe_exit(peer, message.rank, message.value) +
                               "; it is started again");
      case Kind::lost:
        return go_on_after(shell_status(message.value),
                           describe_exit(peer, message.rank, message.value));
      case Kind::error:
        return fail(message.value,
                    peer.is_remote() ? peer.host.name + ": " + message.text : message.text);
      case Kind::done:
        peer.finished = true;
        return;
      default:
        throw std::runtime_error(peer.host.name + " sent a message that is meant for an agent");
    }
  }

  void name_missing() {
    name_missing_at_ = never;
    std::string names;
    for (const Peer& peer : peers_) names += peer.address ? "" : " " + peer.host.name;
    if (!names.empty()) console_.notice("still waiting for ssh to reach" + names);
  }

  void reserve() {
    // The names given may be aliases that only ssh knows, so addresses that ssh has used come
    // first.
    std::string others;
    for (const Peer& peer : std::span(peers_).subspan(1)) {
      if (peer.is_remote()) {
        others += (peer.address->empty() ? peer.bare_name() : *peer.address) + "\n";
      }
    }
    peers_[0].send({Kind::reserve, 0, 0, job_.address.empty() ? others : ""});
  }

  std::string address_of_rank_0(const std::string& routed) const {
    if (!job_.address.empty()) return job_.address;
    if (peers_.size() == 1) return "127.0.0.1";
    if (!routed.empty()) return routed;
    return peers_[0].address->empty() ? peers_[0].bare_name() : *peers_[0].address;
  }

  void start(const std::string& routed, int port) {
    if (ending_) return;
    std::string host = address_of_rank_0(routed);
    if (host.find(':') != std::string::npos) host = "[" + host + "]";
    for (const std::string& variable :
         {fmt::format("TUTTI_SIZE={}", job_.size), fmt::format("TUTTI_ADDRESS={}:{}", host, port),
          "TUTTI_SECRET=" + make_secret()}) {
      tell_all({Kind::variable, 0, 0, variable});
    }
    tell_all({Kind::start, 0, int(job_.binding)});
    started_ = true;
    wants_input_ = peers_[0].is_remote();
  }

  // One piece at a time, so that a rank 0 that does not read holds up no other message.
  void forward_input() {
    const std::optional<std::string> bytes = read_some(STDIN_FILENO);
    if (bytes && bytes->empty()) return;
    peers_[0].send({Kind::input, 0, 0, bytes.value_or("")});
    wants_input_ = false;
  }

  static std::string describe_exit(const Peer& peer, int rank, int wait_status) {
    return fmt::format("rank {}{} {}", rank, peer.place(), describe_end(wait_status));
  }

  void note_exit(const Peer& peer, int rank, int wait_status) {
    // Once a rank has finished, there is no job left to rejoin.
    if (wait_status == 0 && job_.restarts) tell_all({Kind::restarts, 0, 0});
    if (wait_status == 0) return;
    const std::string text = describe_exit(peer, rank, wait_status);
    // A rank that crashed can be reaped after one that failed because of it.
    if (status_ && WIFSIGNALED(wait_status) && stop_signal_ == 0 && Clock::now() < grace_until_) {
      console_.notice(text);
    }
    fail(shell_status(wait_status), text);
  }

  void lose(Peer& peer) {
    peer.finished = true;
    const bool silent = peer.connection.channel.went_silent();
    const int wait_status = peer.disconnect(silent);
    const std::string cause =
        silent ? fmt::format("it was silent for {} s (see --silence)", job_.silence)
               : fmt::format("{} {}", peer.is_remote() ? "ssh" : "its agent",
                             describe_end(wait_status));
    const int status = silent ? 1 : std::max(shell_status(wait_status), 1);
    const std::string loss = fmt::format("lost {}: {}", peer.host.name, cause);
    if (job_.restarts && started_) return go_on_after(status, loss);
    if (peer.address) return fail(status, loss);
    fail(status, fmt::format("cannot start {} on {}: {}", job_.agent, peer.host.name, cause));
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
    tell_all({Kind::end, 0, int(delay.count())});
    // Before the start there is nothing to wait for, least of all a host that does not answer.
    for (Peer& peer : peers_) peer.finished = peer.finished || !started_;
  }

  void pass_on(int signal) {
    if (signal == SIGUSR1 || signal == SIGUSR2) return tell_all({Kind::signal, 0, signal});
    if (signal == SIGTSTP) {
      tell_all({Kind::signal, 0, SIGSTOP});
      for (Peer& peer : peers_) allow_silence(peer, 0);
      suspending_ = true;
      return;
    }
    // Ctrl-C twice means now. Other signals often come twice, to the process and to its group.
    const bool impatient = signal == SIGINT && stop_signal_ == SIGINT;
    stop_signal_ = signal;
    if (!started_ && !status_) status_ = 128 + signal;
    tell_all({Kind::signal, 0, signal});
    end_job(impatient ? 0 : job_.grace);
    give_up_at_ = std::min(give_up_at_, grace_until_ + agent_delay);  // stdout may be stuck
  }

  void suspend() {
    suspending_ = false;
    raise(SIGSTOP);
    tell_all({Kind::signal, 0, SIGCONT});
    for (Peer& peer : peers_) allow_silence(peer, job_.silence);
  }

  static void allow_silence(Peer& peer, int seconds) {
    if (!peer.is_remote() || !peer.address) return;
    peer.send({Kind::silence, 0, seconds});
    peer.connection.channel.allow_silence(seconds);
  }

  void tell_all(const Message& message) {
    for (Peer& peer : peers_) peer.send(message);
  }

  const Job& job_;
  const Descriptor signals_ = catch_job_signals();
  Console console_;
  std::vector<Peer> peers_;

  bool started_ = false, ending_ = false, suspending_ = false, wants_input_ = false;
  std::optional<int> status_;  // of the first failure
  int loss_status_ = 0;        // of the first loss that was not made good
  int stop_signal_ = 0;
  Deadline grace_until_ = never, give_up_at_ = never, name_missing_at_ = Clock::now() + patience;
};

}  // namespace

int launch(const Job& job) {
  adopt_orphans();
  return Launcher(job).run();
}

}  // namespace tutti::run
