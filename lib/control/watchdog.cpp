#include "lib/control/watchdog.hpp"

#include <bit>

namespace tutti {

std::optional<Watchdog::Loss> Watchdog::check(int peer, double since, bool linked) {
  constexpr double max_interval_seconds = 0.5;
  const double silence = context_.settings.silence;
  const double waited = now() - since;
  if (waited < max_sleep_seconds) return std::nullopt;

  std::shared_ptr<const Ping>& ping = pings_[peer];
  if (ping && !ping->is_done) {
    warn_if_silent(peer, *ping);
    return std::nullopt;
  }
  // A ping from an earlier wait says nothing about this one.
  if (ping && ping->sent_at >= since) {
    const RpcResult& result = ping->result;
    if (result.is_silent()) {
      return Loss{fmt::format("it has been silent for {} s, so it is stopped or cannot be reached; "
                              "tried {}",
                              silence, result.attempts),
                  true};
    }
    if (result.is_gone()) {
      if (result.reply.sender.fenced) return Loss{"it has failed or is fenced; see its own output"};
      if (linked && now() - ping->sent_at < silence) return std::nullopt;
      // If a link outlasts its peer for so long, a network partition has swallowed its close. So a
      // linked peer counts as silent: it may have gone on without this rank before it ended.
      return Loss{
          "it has exited, was killed, or has destroyed the communicator; tried " + result.attempts,
          linked};
    }
    answered_[peer] = ping;
    if (now() - ping->sent_at < std::min(waited / 2, max_interval_seconds)) return std::nullopt;
  }
  ping = endpoint_.ping(peer, silence);
  return std::nullopt;
}

void Watchdog::warn_if_silent(int peer, const Ping& ping) {
  constexpr double warning_seconds = 10;
  if (now() - ping.sent_at < warning_seconds) return;
  if (std::exchange(warned_of_[peer], ping.sent_at) == ping.sent_at) return;
  log(context_.settings.verbosity, TUTTI_LOG_WARN,
      fmt::format("{} has been silent for {} s, so it is stopped or cannot be reached; rank {} "
                  "still waits for it",
                  context_.roster().describe(peer), warning_seconds, context_.rank));
}

const Report* Watchdog::last_report(int peer, double since) const {
  const auto found = answered_.find(peer);
  if (found == answered_.end() || found->second->sent_at < since) return nullptr;
  return &found->second->result.reply.report;
}

Failure Watchdog::lost(int peer, std::string_view during, std::string how) {
  if (how.empty()) {
    how = ask(peer).is_answered()
              ? "it is running, but the connection to it was closed"
              : "its connection closed, so it has exited or was killed; see its own output";
  }
  seek_cause(peer);
  if (const std::optional<Report> goodbye = endpoint_.find_goodbye(peer)) {
    how = "it destroyed the communicator after " + goodbye->history_of(traffic_).last_call();
  }
  return {TUTTI_PEER_LOST,
          fmt::format("{} is lost, in {}: {}", context_.roster().describe(peer), during, how),
          peer};
}

// A kernel sends a call's data before its host has read the call from the kernel's log. So a peer
// whose history is behind this rank's is asked again.
Failure Watchdog::differs(int peer, const std::string& suspicion) {
  constexpr double max_lag_seconds = 5;
  constexpr double retry_seconds = 2e-3;
  const uint64_t calls = context_.history_of(traffic_).calls();
  const double give_up_at = now() + max_lag_seconds;
  RpcResult result = ask(peer);
  while (traffic_ == Traffic::gpu && result.is_answered() &&
         result.reply.report.gpu_history.calls < calls && now() < give_up_at &&
         !endpoint_.await_failure(retry_seconds)) {
    result = ask(peer);
  }
  if (result.is_gone()) seek_cause(peer);
  endpoint_.find_goodbye(peer);
  return {TUTTI_MISMATCH, suspicion};
}

// A rank that leaves because of a failure has first told the ranks at distances 1, 2, 4, ... So on
// a path of such hops from the peer to this rank, the first rank that is still there knows the
// cause.
void Watchdog::seek_cause(int peer) {
  do {
    const auto distance =
        static_cast<unsigned>((context_.rank - peer + context_.size) % context_.size);
    peer = (peer + static_cast<int>(std::bit_floor(distance))) % context_.size;
  } while (peer != context_.rank && ask(peer, 0.5).is_gone());
  endpoint_.await_failure(0);
}

Blame Watchdog::no_answer(int peer, const RpcResult& result) const {
  return {context_.roster().describe(peer) + " does not answer; tried " + result.attempts, peer};
}

Blame Watchdog::find_straggler(int peer) {
  for (std::set<int> visited{context_.rank, peer};;) {
    const RpcResult result = ask(peer);
    if (!result.is_answered()) return no_answer(peer, result);
    const Report& report = result.reply.report;
    const std::string who = context_.roster().describe(peer);
    const HistorySnapshot& history = report.history_of(traffic_);
    const std::string call = history.last_call();
    const Wait* wait = report.collective_wait(traffic_);
    if (wait == nullptr && !history.in_call) {
      if (traffic_ == Traffic::gpu && report.gpu_calls.has_unfinished) {
        return {who +
                    " has made the call, but its stream has not reached it; look for what blocks "
                    "that CUDA stream",
                peer};
      }
      const std::optional<Wait> other = blocking_wait(report.waits);
      return {fmt::format("{} has not arrived; its last call was {}{}", who,
                          history.calls == 0 ? "init" : call,
                          other ? ", and it waits in " + printable(other->call) : ""),
              peer};
    }

    if (wait == nullptr || wait->peer < 0 || wait->peer >= context_.size ||
        !visited.insert(wait->peer).second) {
      return {fmt::format("{} is in {}, but no data passes; check the network", who, call), peer};
    }
    peer = wait->peer;
  }
}

std::string Watchdog::find_deadlock(bool only_unmatched) {
  const auto wait_of = [&](int rank) -> std::optional<Wait> {
    if (rank < 0 || rank >= context_.size) return std::nullopt;
    const std::optional<Wait> wait =
        blocking_wait(rank == context_.rank ? context_.waits.list() : ask(rank).reply.report.waits);
    return wait && (wait->is_unmatched || !only_unmatched) ? wait : std::nullopt;
  };
  const std::optional<std::string> deadlock = tutti::find_deadlock(context_.rank, wait_of);
  return deadlock ? "; " + *deadlock : "";
}

Blame Watchdog::find_silent(std::span<const int> peers) {
  for (const int peer : peers) {
    if (peer == context_.rank) continue;
    if (const RpcResult result = ask(peer); result.is_silent()) return no_answer(peer, result);
  }
  return {"all of them answer, but slowly"};
}

}  // namespace tutti
