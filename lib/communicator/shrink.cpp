// The ranks open a twin of the old communicator that survives, and split that.
//
// The old communicator may have no lifelines, so a rank that refuses connections is taken for dead.
// But it may instead have shrunk without this rank, and then destroyed the old communicator. So
// whoever leaves a rank out sends it a notice, which the kernel keeps for a stopped process, and
// goes on answering for the old communicator (closed_member.hpp).
#include "lib/communicator/shrink.hpp"

#include <future>

#include "lib/communicator/split.hpp"
#include "lib/os/log.hpp"
#include "lib/os/thread.hpp"

namespace tutti {
namespace {

using RpcResults = std::map<int, RpcResult>;

constexpr double notice_seconds = 0.3;

void heed_interrupt(const Member& member) {
  if (member.settings().interrupt.requested())
    throw Failure(TUTTI_ABORTED, "shrink was interrupted");
}

// Unlike Member::ask_and_wait, this asks several at once, and for a member that has failed too.
RpcResults ask_each(Member& member, const std::vector<int>& peers, Purpose purpose,
                    double timeout) {
  std::map<int, std::future<RpcResult>> futures;
  for (const int peer : peers) {
    const auto promise = std::make_shared<std::promise<RpcResult>>();
    futures[peer] = promise->get_future();
    member.ask(peer, {.purpose = purpose}, timeout, [promise](RpcResult outcome) {
      outcome.socket = {};
      promise->set_value(std::move(outcome));
    });
  }
  RpcResults outcomes;
  for (auto& [peer, future] : futures) {
    while (future.wait_for(as_duration(max_sleep_seconds)) != std::future_status::ready) {
      if (purpose != Purpose::fence) heed_interrupt(member);
    }
    outcomes[peer] = future.get();
  }
  return outcomes;
}

View current_view(const Member& old) {
  return old.membership() ? *old.membership()->view() : View::first(old.roster().size());
}

std::set<int> doubted_by_anyone(Member& old, const RpcResults& outcomes) {
  std::set<int> ranks = old.reachability().doubted_ranks();
  for (const auto& [peer, outcome] : outcomes) {
    if (outcome.kind != RpcResult::Kind::answered) continue;
    ranks.insert(outcome.reply.report.doubted.begin(), outcome.reply.report.doubted.end());
  }
  // No cut lies within a host.
  std::erase_if(ranks, [&](int rank) {
    return rank < 0 || rank >= old.roster().size() || !old.reachability().is_remote(rank);
  });
  return ranks;
}

// For a peer that refuses connections. Beyond a network that was cut, no notice could be left.
bool counts_as_dead(const Member& old, int peer, const std::set<int>& doubted) {
  if (const Membership* membership = old.membership()) {
    if (const std::optional<bool> contesting = membership->died_contesting(peer))
      return !*contesting;
  }
  return !old.was_given_up() && !doubted.contains(peer);
}

// Returns when each peer is gone, is silent, or has opened its twin and was still running when the
// twin's lifelines had been tied.
void await_peers(Member& old, Member& interim) {
  const Roster& roster = old.roster();
  const Settings& settings = old.settings();
  Membership& membership = *interim.membership();
  const View view = current_view(old);
  std::vector<int> awaited;
  for (int peer = 0; peer < roster.size(); ++peer) {
    if (peer == roster.rank) continue;
    view.find(peer) != nullptr ? awaited.push_back(peer) : membership.presume_dead(peer);
  }

  const ClockThread keeper;  // Asking a silent peer keeps this thread from its stopwatch.
  const double timeout = std::min(settings.silence, settings.timeout);
  std::vector<int> silent;
  std::vector<int> opened;
  bool is_tied = false;
  bool has_warned = false;
  for (Stopwatch stopwatch;;) {
    const RpcResults outcomes = ask_each(old, std::exchange(awaited, {}), Purpose::shrink, timeout);
    old.catch_up();
    for (const auto& [peer, outcome] : outcomes) {
      if (outcome.reply.report.shrinks <= old.shrinks()) continue;
      old.fence("the other ranks have shrunk the communicator without it");
    }
    old.refuse_if_fenced();
    const std::set<int> doubted = doubted_by_anyone(old, outcomes);
    std::vector<int> running;
    for (const auto& [peer, outcome] : outcomes) {
      if (outcome.kind == RpcResult::Kind::answered) running.push_back(peer);
      if (outcome.kind == RpcResult::Kind::silent) silent.push_back(peer);
      if (outcome.kind == RpcResult::Kind::gone && counts_as_dead(old, peer, doubted)) {
        membership.presume_dead(peer);
      }
    }
    for (const auto& [peer, outcome] : ask_each(interim, running, Purpose::exchange, timeout)) {
      (outcome.kind == RpcResult::Kind::answered ? opened : awaited).push_back(peer);
    }
    interim.refuse_if_fenced();
    if (awaited.empty()) {
      if (std::exchange(is_tied, true)) break;
      membership.connect();
      awaited = std::move(opened);
      opened.clear();
      continue;
    }

    const double waited = stopwatch.read();
    const auto describe = [&](std::string_view verb, double seconds) {
      return fmt::format("shrink {} {} s: {} is running, but has not called it", verb, seconds,
                         roster.describe(awaited.front()));
    };
    if (waited >= settings.timeout) {
      throw Failure(TUTTI_TIMEOUT, describe("timed out after", settings.timeout));
    }
    if (waited >= long_wait_seconds && !std::exchange(has_warned, true)) {
      log(settings.verbosity, TUTTI_LOG_WARN, describe("has waited", long_wait_seconds));
    }
    old.set_waits({{Wait::Kind::shrink, awaited.front(), 0, true, false, waited, "shrink"}});
    heed_interrupt(old);
    poll_for({}, std::min(max_sleep_seconds, 0.001 + waited / 8));
  }
  for (const int peer : silent) membership.request_view_change(0, peer);
}

void fence_those_left_out(Member& old, const Communicator& interim) {
  std::vector<int32_t> active(interim.size());
  interim.write_active(nullptr, active.data());
  std::vector<int> left_out = current_view(old).ranks();
  std::erase_if(left_out, [&](int rank) { return active[rank] != 0; });
  const RpcResults outcomes = ask_each(old, left_out, Purpose::fence, notice_seconds);
  const auto is_silent = [](const auto& entry) {
    return entry.second.kind == RpcResult::Kind::silent;
  };
  if (old.membership() == nullptr || std::ranges::none_of(outcomes, is_silent)) return;
  old.membership()->contest_epoch();
  old.catch_up();
}

// The failure of a communicator that serves shrink has either ended it, or has come too late to
// matter.
struct Discard {
  void operator()(Communicator* comm) const {
    try {
      comm->destroy();
    } catch (const Failure&) {  // NOLINT(bugprone-empty-catch)
    }
  }
};
using OwnedCommunicator = std::unique_ptr<Communicator, Discard>;

Communicator* split_interim(Communicator& parent, const std::shared_ptr<Member>& member,
                            const Settings& wanted) {
  Member& old = parent.member();
  try {
    await_peers(old, *member);
    old.set_waits({});
  } catch (const std::exception&) {
    old.set_waits({});
    parent.service()->close(*member);
    throw;
  }
  const OwnedCommunicator interim(Communicator::create(parent.service(), member));
  OwnedCommunicator part;
  try {
    part.reset(split(*interim, 0, 0, wanted));
  } catch (const Failure& failure) {
    // A second try must not open a twin of the same id, which would have forgotten its votes. If
    // only the part's settings differ, all ranks have come this far, and go on to the next id.
    failure.status() == TUTTI_MISMATCH && !member->failed() ? old.count_shrink()
                                                            : old.fence("its shrink has failed");
    throw;
  }
  // This process may have been stopped since it last looked for a notice.
  old.catch_up();
  old.refuse_if_fenced();
  old.count_shrink();
  fence_those_left_out(old, *interim);
  return part.release();
}

}  // namespace

Communicator* shrink(Communicator& parent, const Config* config) {
  parent.refuse_if_inherited();
  Member& old = parent.member();
  const Settings wanted = settings_of_part(old.settings(), config);
  Settings settings = old.settings();
  settings.survive = true;
  settings.verbosity = 0;
  settings.trace.clear();
  Roster roster = old.roster();
  roster.id = mix(mix(roster.id, "shrink"), old.shrinks());
  roster.join_key = {};

  old.reachability().set_shrinking(true);
  const auto end = [](Reachability* reachability) { reachability->set_shrinking(false); };
  const std::unique_ptr<Reachability, decltype(end)> shrinking(&old.reachability());

  std::shared_ptr<Member> interim;
  try {
    old.refuse_if_fenced();
    interim = std::make_shared<Member>(*parent.service(), std::move(roster), std::move(settings));
    parent.service()->open(interim);
    return split_interim(parent, interim, wanted);
  } catch (const Failure&) {
    // The others go on without a rank that has left the twin, so it must not try again.
    if (interim && interim->sender().fenced) old.fence("it was left out of a shrink");
    if (old.sender().fenced) parent.report_failure();
    throw;
  }
}

}  // namespace tutti
