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

std::optional<Watch::Loss> Watch::check(int peer, double since, bool linked) {
  const double silence = member_.settings().silence;
  const double waited = now() - since;
  if (waited < nap_seconds) return std::nullopt;

  std::shared_ptr<Inquiry>& inquiry = inquiries_[peer];
  if (inquiry && !inquiry->over) return std::nullopt;
  // What was learnt in an earlier wait says nothing about this one.
  if (inquiry && inquiry->asked_at >= since) {
    const Outcome& outcome = inquiry->outcome;
    if (outcome.kind == Outcome::Kind::silent) {
      return Loss{
          fmt::format(
              "it has been silent for {} s, so it is stopped or cannot be reached; tried {}",
              silence, outcome.attempts),
          true};
    }
    if (outcome.kind == Outcome::Kind::gone) {
      if (outcome.reply.standing.retired) {
        return Loss{"it has failed or is fenced; see its own output", false};
      }
      if (linked && now() - inquiry->asked_at < silence) return std::nullopt;
      // A link that outlasts its peer for so long has lost its close to a cut.
      return Loss{
          fmt::format("it has exited, was killed, or has destroyed the communicator; tried {}",
                      outcome.attempts),
          linked};
    }
    answered_[peer] = inquiry;
    if (now() - inquiry->asked_at < std::min(waited / 2, max_interval_seconds)) return std::nullopt;
  }

  inquiry = std::make_shared<Inquiry>();
  inquiry->asked_at = now();
  member_.ask(peer, {}, silence, [asked = inquiry](Outcome outcome) {
    asked->outcome = {outcome.kind, std::move(outcome.attempts), std::move(outcome.reply)};
    asked->over = true;
  });
  return std::nullopt;
}

const Report* Watch::last_report(int peer, double since) const {
  const auto found = answered_.find(peer);
  if (found == answered_.end() || found->second->asked_at < since) return nullptr;
  return &found->second->outcome.reply.report;
}

bool Watch::is_gone(int peer) {
  return member_.ask_and_wait(peer, answer_seconds).kind == Outcome::Kind::gone;
}

Failure Watch::lost(int peer, std::string_view during, std::string how) {
  if (how.empty()) {
    const bool alive = member_.ask_and_wait(peer, answer_seconds).kind == Outcome::Kind::answered;
    how = alive ? "it is running, but the connection to it was closed"
                : "its connection closed, so it has exited or was killed; see its own output";
  }
  seek_cause(peer);
  if (const std::optional<Report> farewell = member_.recall_farewell(peer)) {
    how = fmt::format("it destroyed the communicator after {}", farewell->past.last_call());
  }
  return {TUTTI_PEER_LOST,
          fmt::format("{} is lost, in {}: {}", member_.roster().describe(peer), during, how)};
}

Failure Watch::differs(int peer, const std::string& suspicion) {
  if (is_gone(peer)) seek_cause(peer);
  member_.recall_farewell(peer);
  return {TUTTI_MISMATCH, suspicion};
}

// A rank that leaves because of a failure has first told those at distances 1, 2, 4, ... So on a
// path of such hops from the peer to this rank, the first one that is still there knows the cause.
void Watch::seek_cause(int peer) {
  const int rank = member_.roster().rank;
  const int size = member_.roster().size();
  do {
    const auto distance = static_cast<unsigned>((rank - peer + size) % size);
    peer = (peer + static_cast<int>(std::bit_floor(distance))) % size;
  } while (peer != rank && member_.ask_and_wait(peer, witness_seconds).kind == Outcome::Kind::gone);
  member_.await_failure(0);
}

std::string Watch::find_straggler(int peer) {
  const Roster& roster = member_.roster();
  for (std::set<int> visited{roster.rank, peer};;) {
    const Outcome outcome = member_.ask_and_wait(peer, answer_seconds);
    const Report& report = outcome.reply.report;
    const std::string who = roster.describe(peer);
    if (outcome.kind != Outcome::Kind::answered) {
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

std::string Watch::find_deadlock(bool only_unmatched) {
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

std::string Watch::find_silent(std::span<const int> peers) {
  const Roster& roster = member_.roster();
  for (const int peer : peers) {
    if (peer == roster.rank) continue;
    const Outcome outcome = member_.ask_and_wait(peer, answer_seconds);
    if (outcome.kind != Outcome::Kind::silent) continue;
    return fmt::format("{} does not answer; tried {}", roster.describe(peer), outcome.attempts);
  }
  return "all of them answer, but slowly";
}

}  // namespace tutti
