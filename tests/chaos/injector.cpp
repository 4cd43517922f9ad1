#include "tests/chaos/injector.hpp"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

namespace tutti::testing::chaos {
namespace {

constexpr double heartbeat_seconds = 0.1;
constexpr double idle_init_seconds = 0.02;
constexpr double retry_seconds = 0.004;
constexpr int most_descriptors = 256;

bool is_tcp_connection(int descriptor) {
  sockaddr_storage peer{};
  socklen_t length = sizeof peer;
  return getpeername(descriptor, reinterpret_cast<sockaddr*>(&peer), &length) == 0 &&
         (peer.ss_family == AF_INET || peer.ss_family == AF_INET6);
}

// A rank inherits no descriptor above 2, so every connection is tutti's own.
std::vector<int> find_connections() {
  std::vector<int> connections;
  for (int descriptor = 3; descriptor < most_descriptors; ++descriptor) {
    if (is_tcp_connection(descriptor)) connections.push_back(descriptor);
  }
  return connections;
}

// Connecting a TCP socket to AF_UNSPEC sends a reset, and both ends then get ECONNRESET.
void reset_connection(int descriptor) {
  // The library may close the descriptor and reuse its number at any time.
  const int copy = fcntl(descriptor, F_DUPFD_CLOEXEC, 3);
  if (copy < 0) return;
  const sockaddr nowhere{.sa_family = AF_UNSPEC};
  if (is_tcp_connection(copy)) std::ignore = connect(copy, &nowhere, sizeof nowhere);
  close(copy);
}

}  // namespace

Injector::Injector(const Scenario& scenario, SharedState& shared, int process)
    : scenario_(scenario),
      shared_(shared),
      process_(process),
      journal_(shared.journals.at(process)),
      thread_([this] { watch(); }) {}

void Injector::finish() {
  if (finished_.exchange(true)) return;
  journal_.injector.post();
  thread_.join();
}

bool Injector::is_mine(const Fault& fault) const {
  return process_ == (fault.phase == Phase::rejoin ? scenario_.size : fault.victim);
}

bool Injector::enter(Phase phase, tutti_comm* comm, bool is_last_step) {
  {
    const std::lock_guard lock(mutex_);
    comm_ = phase == Phase::destroy ? nullptr : comm;
  }
  // tutti calls the interrupt callback only during a wait, so the other ranks sleep to make the
  // victim wait.
  if (const Fault& first = scenario_.faults.front();
      first.kind == FaultKind::interrupt && !is_mine(first) && shared_.injections[0].due != 0 &&
      !std::exchange(has_slept_, true)) {
    sleep_seconds(0.3);
  }
  for (size_t index = 0; index < scenario_.faults.size(); ++index) {
    const Fault& fault = scenario_.faults[index];
    if (!is_mine(fault) || fault.phase != phase) continue;
    if (index > 0 && shared_.injections[0].time == 0) continue;
    if (fault.occurrence == Fault::last_step && !is_last_step) continue;
    if (entries_.at(index)++ != std::max(fault.occurrence, 0)) continue;

    journal_.phase = phase;
    if (fault.kind == FaultKind::mismatch) {
      if (tutti_comm_size(comm) == 1) return false;
      record(index, now());
      return true;
    }
    if (fault.kind == FaultKind::late) {
      record(index, now());
      sleep_seconds(fault.duration);
      continue;
    }
    // A lifeline that was reset must reconnect before it can show a death.
    if (index > 0 && scenario_.faults[0].kind == FaultKind::reset && scenario_.survives) {
      sleep_seconds(scenario_.silence / 2);
    }
    shared_.injections.at(index).due = now() + fault.delay * slowness();
    journal_.injector.post();
  }
  return false;
}

// Under load a call takes many times as long, and a fixed delay would hit only its beginning.
double Injector::slowness() const {
  if (journal_.init_ended == 0) return 1;
  const Event& init = journal_.events().front();
  return std::clamp((init.ended - init.began) / idle_init_seconds, 1.0, 30.0);
}

bool Injector::interrupts() {
  const Fault& fault = scenario_.faults.front();
  const Injection& injection = shared_.injections[0];
  if (fault.kind != FaultKind::interrupt || !is_mine(fault) || injection.due == 0 ||
      injection.time != 0) {
    return false;
  }
  record(0, now());
  return true;
}

void Injector::watch() {
  prctl(PR_SET_TIMERSLACK, 1);
  std::array<double, 2> tried{};
  for (double awake = now(); !finished_;) {
    double sleep_time = heartbeat_seconds;
    for (size_t index = 0; index < scenario_.faults.size(); ++index) {
      const Fault& fault = scenario_.faults[index];
      const double due = shared_.injections.at(index).due;
      if (!is_mine(fault) || due == tried.at(index)) continue;
      sleep_time = std::clamp(due - now(), 0.0, sleep_time);
      if (due > now()) continue;
      tried.at(index) = due;
      inject(index);
      // A stop and an abort are meant to take long, so they are not stalls. A pause that load has
      // stretched counts as a stall.
      if (fault.kind == FaultKind::stop || fault.kind == FaultKind::abort) awake = now();
    }
    journal_.injector.wait_for(sleep_time);
    const double before = std::exchange(awake, now());
    journal_.longest_stall = std::max<double>(journal_.longest_stall, awake - before - sleep_time);
  }
}

void Injector::inject(size_t index) {
  const double time = now();
  switch (scenario_.faults[index].kind) {
    case FaultKind::kill:
      record(index, time);
      raise(SIGKILL);
      return;
    case FaultKind::stop:
    case FaultKind::pause:
      record(index, time);
      raise(SIGSTOP);
      return;
    case FaultKind::reset:
      return reset(index);
    case FaultKind::abort:
      if (const std::lock_guard lock(mutex_); comm_ != nullptr) {
        record(index, time);
        RANK_OK(tutti_comm_abort(comm_, "chaos"));
      }
      return;
    case FaultKind::interrupt:  // Injected by interrupts(), when tutti next calls the callback.
      return;
    default:  // The supervisor cuts the network.
      return record(index, time);
  }
}

// Resets one connection, or all of them, as a gateway does when it restarts.
void Injector::reset(size_t index) {
  std::vector<int> connections = find_connections();
  if (connections.empty()) {
    // Links are made when a call first needs them.
    shared_.injections.at(index).due = now() + retry_seconds;
    return;
  }
  Dice dice(derive(scenario_.seed, 10 + index));
  if (dice.one_in(2)) connections = {dice.pick(connections)};
  record(index, now());
  std::ranges::for_each(connections, reset_connection);
  shared_.injections.at(index).ended = now();
}

void Injector::record(size_t index, double time) {
  Injection& injection = shared_.injections.at(index);
  injection.process = process_;
  injection.phase = journal_.phase.load();
  injection.time = time;
  if (const Fault& last = scenario_.faults.back(); index == 0 && last.phase == Phase::none) {
    shared_.injections[1].due = time + last.delay;
    shared_.journals.at(last.victim).injector.post();
  }
  const FaultKind kind = scenario_.faults[index].kind;
  if (kind == FaultKind::cut || kind == FaultKind::outage) shared_.supervisor.post();
}

}  // namespace tutti::testing::chaos
