// Shrink opens an interim communicator that survives, over the same ranks as the old one, lets its
// members agree on who is left, and splits it. "Shrink" in docs/internals/agreement.md says when a
// rank that refuses connections counts as dead. With shrink_to the caller says who is left, so the
// interim has only those ranks, and need not survive.
#include <numeric>

#include "lib/communicator/split.hpp"

namespace tutti {
namespace {

using Pings = std::map<int, std::shared_ptr<const Ping>>;

// Unlike Endpoint::ping_and_wait, this waits even if the communicator has failed.
Pings ping_all(ControlPlane& control, const std::vector<int>& peers, Purpose purpose,
               double timeout) {
  Pings pings;
  for (const int peer : peers) pings[peer] = control.endpoint.ping(peer, timeout, purpose);
  Deadline deadline = control.deadline();
  for (const auto& entry : pings) {
    const Ping& ping = *entry.second;
    while (!control.notifier.wait_for(max_sleep_seconds, [&] { return ping.is_done.load(); })) {
      // The notices come after the shrink has succeeded, so nothing may make it fail.
      if (purpose == Purpose::fence) {
        if (ping.is_dropped) break;
      } else if (ping.is_dropped) {
        throw Failure(TUTTI_SYSTEM_ERROR,
                      fmt::format("shrink cannot ask {} whether it runs; this process may lack "
                                  "memory or descriptors (see ulimit -n)",
                                  control.roster().describe(entry.first)),
                      control.rank);
      } else if (deadline.interrupted()) {
        throw Failure(TUTTI_ABORTED, "shrink was interrupted");
      }
    }
  }
  return pings;
}

View current_view(const ControlPlane& old) {
  return old.membership ? *old.membership->view() : View::first(old.size);
}

std::set<int> doubted_by_anyone(const ControlPlane& old, const Pings& pings) {
  std::set<int> ranks = old.endpoint.reachability.doubted_ranks();
  for (const auto& [peer, ping] : pings) {
    const std::vector<int32_t>& doubted = ping->result.reply.report.doubted;
    if (ping->result.is_answered()) ranks.insert(doubted.begin(), doubted.end());
  }
  // No network partition lies within a host.
  std::erase_if(ranks, [&](int rank) {
    return rank < 0 || rank >= old.size || !old.roster().is_remote(rank);
  });
  return ranks;
}

// For a peer that refuses connections. Across a partition, it could not have left a notice.
bool counts_as_dead(const ControlPlane& old, int peer, const std::set<int>& doubted) {
  const auto death = old.membership ? old.membership->death_of(peer) : std::nullopt;
  if (death) return death->contested <= old.membership->epoch();
  return old.endpoint.reachability.given_up() != old.rank && !doubted.contains(peer);
}

// Returns when each peer is gone, is silent, or has opened its interim communicator and was still
// running when the lifelines of that had been connected.
void await_peers(ControlPlane& old, ControlPlane& interim) {
  Membership& membership = *interim.membership;
  const View view = current_view(old);
  std::vector<int> awaited;
  for (int peer = 0; peer < old.size; ++peer) {
    if (peer == old.rank) continue;
    view.find(peer) != nullptr ? awaited.push_back(peer) : membership.presume_dead(peer);
  }

  const ClockThread clock_thread;  // A ping to a silent peer keeps this thread from its deadline.
  const double timeout = old.settings.silence_in_shrink();
  std::vector<int> silent;
  std::vector<int> opened;
  bool has_lifelines = false;
  bool has_asked_twice = false;
  for (Deadline deadline = old.deadline();;) {
    const Pings pings = ping_all(old, std::exchange(awaited, {}), Purpose::shrink, timeout);
    old.endpoint.catch_up();
    for (const auto& [peer, ping] : pings) {
      if (ping->result.reply.report.shrinks <= old.shrinks) continue;
      old.failure.fence("the other ranks have shrunk the communicator without it");
    }
    old.failure.throw_if_fenced();
    const std::set<int> doubted = doubted_by_anyone(old, pings);
    std::vector<int> running;
    for (const auto& [peer, ping] : pings) {
      if (ping->result.is_answered()) running.push_back(peer);
      if (ping->result.is_silent()) silent.push_back(peer);
      if (ping->result.is_gone() && counts_as_dead(old, peer, doubted))
        membership.presume_dead(peer);
    }
    for (const auto& [peer, ping] : ping_all(interim, running, Purpose::exchange, timeout)) {
      (ping->result.is_answered() ? opened : awaited).push_back(peer);
    }
    interim.failure.throw_if_fenced();
    if (awaited.empty() && !std::exchange(has_lifelines, true)) {
      membership.connect();
      awaited = std::exchange(opened, {});
      continue;
    }
    if (awaited.empty()) {
      std::vector<int> reached = opened;
      reached.push_back(old.rank);
      if (is_quorum(reached, silent)) break;
      // A minority leads no ballot. If the network came back during one, the silent ranks that have
      // called shrink would vote out those that are about to.
      if (std::exchange(has_asked_twice, true)) return membership.concede(silent);
      awaited = std::exchange(silent, {});
      continue;
    }

    const int late = awaited.front();
    const auto describe = [&](std::string_view verb) {
      return Blame{fmt::format("shrink {}: {} is running, but has not called it", verb,
                               old.roster().describe(late)),
                   late};
    };
    if (const std::optional<Failure> over = deadline.check(describe)) throw Failure(*over);
    old.waits.set_others({{Wait::Kind::shrink, late, 0, true, false, deadline.waited(), "shrink"}});
    poll_for({}, deadline.pause_seconds());
  }
  for (const int peer : silent) membership.request_view_change(0, peer);
}

void fence_those_left_out(ControlPlane& old, const Communicator& interim) {
  std::vector<int32_t> active(interim.size());
  interim.write_active(nullptr, active.data());
  std::vector<int> left_out = current_view(old).ranks();
  std::erase_if(left_out, [&](int rank) { return active[rank] != 0; });
  const Pings pings =
      ping_all(old, left_out, Purpose::fence, old.endpoint.notice_seconds(left_out));
  const auto is_silent = [](const auto& entry) { return entry.second->result.is_silent(); };
  if (!old.membership || std::ranges::none_of(pings, is_silent)) return;
  old.membership->contest_epoch();
  old.endpoint.catch_up();
}

// A failure of such a communicator has either ended the shrink, or has come too late to matter.
struct DestroyIgnoringFailure {
  void operator()(Communicator* comm) const try { comm->destroy(); } catch (const Failure&) {
  }
};
using OwnedCommunicator = std::unique_ptr<Communicator, DestroyIgnoringFailure>;

Communicator* split_interim(Communicator& parent, const std::shared_ptr<ControlPlane>& control,
                            const Settings& wanted) {
  ControlPlane& old = parent.control();
  const OwnedCommunicator interim(Communicator::create(parent.service(), control));
  OwnedCommunicator part;
  try {
    part.reset(split(*interim, 0, 0, wanted));
  } catch (const Failure& failure) {
    // A second try must not reuse the interim's id, since it would have forgotten its promises. If
    // only the part's settings differ, all ranks have come this far, and go on to the next id.
    const bool may_retry = failure.status() == TUTTI_MISMATCH && !control->failure.is_set();
    may_retry ? void(++old.shrinks) : old.failure.fence("its shrink has failed");
    throw;
  }
  // This process may have been stopped since it last looked for a notice.
  old.endpoint.catch_up();
  old.failure.throw_if_fenced();
  ++old.shrinks;
  fence_those_left_out(old, *interim);
  return part.release();
}

// Returns when all have opened the interim. A rank that has not looks as if it were gone, so the
// old communicator tells whether it runs.
void await_members(ControlPlane& old, ControlPlane& interim, std::span<const int> ranks) {
  std::vector<int> awaited(ranks.size());
  std::iota(awaited.begin(), awaited.end(), 0);
  std::erase(awaited, interim.rank);
  const ClockThread clock_thread;
  const double timeout = old.settings.silence_in_shrink();
  for (Deadline deadline = old.deadline();; poll_for({}, deadline.pause_seconds())) {
    std::vector<int> late;
    for (const auto& [member, ping] :
         ping_all(interim, std::exchange(awaited, {}), Purpose::exchange, timeout)) {
      if (ping->result.is_answered()) continue;
      awaited.push_back(member);
      late.push_back(ranks[member]);
    }
    if (late.empty()) return;
    for (const auto& [peer, ping] : ping_all(old, late, Purpose::exchange, timeout)) {
      if (ping->result.is_answered()) continue;
      throw Failure(TUTTI_PEER_LOST,
                    fmt::format("shrink was to keep {}, which is {}", old.roster().describe(peer),
                                ping->result.is_silent() ? "silent" : "gone"),
                    peer);
    }
    const auto describe = [&](std::string_view verb) {
      return Blame{fmt::format("shrink {}: {} is running, but has not called it with these ranks",
                               verb, old.roster().describe(late.front())),
                   late.front()};
    };
    if (const std::optional<Failure> over = deadline.check(describe)) throw Failure(*over);
  }
}

}  // namespace

Communicator* shrink(Communicator& parent, const Config* config) {
  parent.refuse_if_inherited();
  ControlPlane& old = parent.control();
  const Settings wanted = settings_of_part(old.settings, config);
  Settings settings = old.settings;
  settings.survive = true;
  settings.verbosity = 0;
  settings.trace.clear();
  Roster roster = old.roster();
  roster.id = mix(mix(roster.id, "shrink"), old.shrinks);
  roster.join_key = {};

  old.endpoint.reachability.set_shrinking(true);
  const auto end = [](ControlPlane* control) {
    control->endpoint.reachability.set_shrinking(false);
    control->waits.set_others({});
  };
  const std::unique_ptr<ControlPlane, decltype(end)> shrinking(&old);

  std::shared_ptr<ControlPlane> interim;
  try {
    old.failure.throw_if_fenced();
    interim = ControlPlane::open(old.service, std::move(roster), std::move(settings));
    await_peers(old, *interim);
    old.waits.set_others({});
    return split_interim(parent, interim, wanted);
  } catch (const Failure&) {
    // The others go on without a rank that has left the interim, so that rank must not try again.
    if (interim && interim->failure.is_fenced()) old.failure.fence("it was left out of a shrink");
    if (old.failure.is_fenced()) parent.report_failure();
    throw;
  }
}

Communicator* shrink_to(Communicator& parent, std::span<const int> ranks, const Config* config) {
  parent.refuse_if_inherited();
  check_members(parent, ranks);
  ControlPlane& old = parent.control();
  const Settings wanted = settings_of_part(old.settings, config);
  // With survive, the ranks that are left out could go on as the job, and so would the part.
  if (wanted.survive || old.settings.survive)
    throw Failure(TUTTI_UNSUPPORTED, "shrink_to does not work with survive=1; use shrink");
  old.failure.throw_if_fenced();
  Settings settings = old.settings;
  settings.verbosity = 0;
  settings.trace.clear();
  uint64_t digest = mix(old.roster().id, "shrink to");
  for (const int rank : ranks) digest = mix(digest, rank);
  std::atomic<uint32_t>& earlier = parent.shrinks_to(digest);

  const std::shared_ptr<ControlPlane> control = open_part(
      parent, ranks, mix(digest, earlier), old.roster().shortest_silence, std::move(settings));
  await_members(old, *control, ranks);
  const OwnedCommunicator interim(Communicator::create(parent.service(), control));
  Communicator* const part = split(*interim, 0, 0, wanted);
  ++earlier;
  return part;
}

}  // namespace tutti
