#include "lib/control/watchdog.hpp"

#include <bit>
#include <set>

#include "lib/os/log.hpp"

namespace tutti {
namespace {

constexpr double answer_seconds = 2;
constexpr double witness_seconds = 0.5;
constexpr double max_interval_seconds = 0.5;

}  // namespace

std::optional<Watchdog::Loss> Watchdog::check(int peer, double since, bool linked) {
  const double silence = member_.settings().silence;
  const double waited = now() - since;
  if (waited < max_sleep_seconds) return std::nullopt;

  std::shared_ptr<Ping>& ping = pings_[peer];
  if (ping && !ping->over) return std::nullopt;
  // What was learnt in an earlier wait says nothing about this one.
  if (ping && ping->asked_at >= since) {
    const RpcResult& outcome = ping->outcome;
    if (outcome.kind == RpcResult::Kind::silent) {
      return Loss{
          fmt::format(
              "it has been silent for {} s, so it is stopped or cannot be reached; tried {}",
              silence, outcome.attempts),
          true};
    }
    if (outcome.kind == RpcResult::Kind::gone) {
      if (outcome.reply.sender.fenced) {
        return Loss{"it has failed or is fenced; see its own output", false};
      }
      if (linked && now() - ping->asked_at < silence) return std::nullopt;
      // A link that outlasts its peer for so long has lost its close to a cut.
      return Loss{
          fmt::format("it has exited, was killed, or has destroyed the communicator; tried {}",
                      outcome.attempts),
          linked};
    }
    answered_[peer] = ping;
    if (now() - ping->asked_at < std::min(waited / 2, max_interval_seconds)) return std::nullopt;
  }

  ping = std::make_shared<Ping>();
  ping->asked_at = now();
  member_.ask(peer, {}, silence, [asked = ping](RpcResult outcome) {
    asked->outcome = {outcome.kind, std::move(outcome.attempts), std::move(outcome.reply)};
    asked->over = true;
  });
  return std::nullopt;
}

const Report* Watchdog::last_report(int peer, double since) const {
  const auto found = answered_.find(peer);
  if (found == answered_.end() || found->second->asked_at < since) return nullptr;
  return &found->second->outcome.reply.report;
}

bool Watchdog::is_gone(int peer) {
  return member_.ask_and_wait(peer, answer_seconds).kind == RpcResult::Kind::gone;
}

Failure Watchdog::lost(int peer, std::string_view during, std::string how) {
  if (how.empty()) {
    const bool alive = member_.ask_and_wait(peer, answer_seconds).kind == RpcResult::Kind::answered;
    how = alive ? "it is running, but the connection to it was closed"
                : "its connection closed, so it has exited or was killed; see its own output";
  }
  seek_cause(peer);
  if (const std::optional<Report> goodbye = member_.find_goodbye(peer)) {
    how = fmt::format("it destroyed the communicator after {}", goodbye->past.last_call());
  }
  return {TUTTI_PEER_LOST,
          fmt::format("{} is lost, in {}: {}", member_.roster().describe(peer), during, how), peer};
}

Failure Watchdog::differs(int peer, const std::string& suspicion) {
  if (is_gone(peer)) seek_cause(peer);
  member_.find_goodbye(peer);
  return {TUTTI_MISMATCH, suspicion};
}

// A rank that leaves because of a failure has first told those at distances 1, 2, 4, ... So on a
// path of such hops from the peer to this rank, the first one that is still there knows the cause.
void Watchdog::seek_cause(int peer) {
  const int rank = member_.roster().rank;
  const int size = member_.roster().size();
  do {
    const auto distance = static_cast<unsigned>((rank - peer + size) % size);
    peer = (peer + static_cast<int>(std::bit_floor(distance))) % size;
  } while (peer != rank &&
           member_.ask_and_wait(peer, witness_seconds).kind == RpcResult::Kind::gone);
  member_.await_failure(0);
}

std::string Watchdog::find_straggler(int peer) {
  const Roster& roster = member_.roster();
  for (std::set<int> visited{roster.rank, peer};;) {
    const RpcResult outcome = member_.ask_and_wait(peer, answer_seconds);
    const Report& report = outcome.reply.report;
    const std::string who = roster.describe(peer);
    if (outcome.kind != RpcResult::Kind::answered) {
      return fmt::format("{} does not answer; tried {}", who, outcome.attempts);
    }
    if (!report.past.in_call) {
      const std::optional<Wait> other = blocking_wait(report.waits);
      return fmt::format("{} has not arrived; its last call was {}{}", who, report.past.last_call(),
                         other ? ", and it waits in " + printable(other->call) : "");
    }
    const Wait* wait = report.collective_wait();
    if (wait == nullptr || wait->peer < 0 || wait->peer >= roster.size() ||
        !visited.insert(wait->peer).second) {
      return fmt::format("{} is in {}, but no data passes; check the network", who,
                         report.past.last_call());
    }
    peer = wait->peer;
  }
}

std::string Watchdog::find_deadlock(bool only_unmatched) {
  const Roster& roster = member_.roster();
  const auto wait_of = [&](int rank) -> std::optional<Wait> {
    if (rank < 0 || rank >= roster.size()) return std::nullopt;
    const std::optional<Wait> wait = blocking_wait(
        rank == roster.rank ? member_.waits()
                            : member_.ask_and_wait(rank, answer_seconds).reply.report.waits);
    return wait && (wait->is_unmatched || !only_unmatched) ? wait : std::nullopt;
  };
  const std::optional<std::string> deadlock = tutti::find_deadlock(roster.rank, wait_of);
  return deadlock ? "; " + *deadlock : "";
}

std::string Watchdog::find_silent(std::span<const int> peers) {
  const Roster& roster = member_.roster();
  for (const int peer : peers) {
    if (peer == roster.rank) continue;
    const RpcResult outcome = member_.ask_and_wait(peer, answer_seconds);
    if (outcome.kind != RpcResult::Kind::silent) continue;
    return fmt::format("{} does not answer; tried {}", roster.describe(peer), outcome.attempts);
  }
  return "all of them answer, but slowly";
}

}  // namespace tutti
