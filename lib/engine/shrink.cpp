// The ranks open a twin of the old communicator that survives, and split that.
#include "lib/engine/shrink.hpp"

#include <fmt/core.h>

#include <future>

#include "lib/base/thread.hpp"
#include "lib/engine/split.hpp"

namespace tutti {
namespace {

using Outcomes = std::map<int, Outcome>;

void heed_interrupt(const Member& member) {
  if (member.settings().interrupt.requested())
    throw Failure(TUTTI_ABORTED, "shrink was interrupted");
}

// Unlike Member::ask_and_wait, this asks several at once, and for a member that has failed too.
Outcomes ask_each(Member& member, const std::vector<int>& peers) {
  std::map<int, std::future<Outcome>> futures;
  for (const int peer : peers) {
    const auto promise = std::make_shared<std::promise<Outcome>>();
    futures[peer] = promise->get_future();
    member.ask(peer, {}, std::min(member.settings().silence, member.settings().timeout),
               [promise](Outcome outcome) { promise->set_value(std::move(outcome)); });
  }
  Outcomes outcomes;
  for (auto& [peer, future] : futures) {
    while (future.wait_for(as_duration(nap_seconds)) != std::future_status::ready) {
      heed_interrupt(member);
    }
    outcomes[peer] = future.get();
    outcomes[peer].socket = {};
  }
  return outcomes;
}

void refuse_if_fenced(Member& old) {
  if (old.standing().retired) throw old.announced_failure();
}

// Returns when each peer has opened its twin, is gone, or is silent.
void await_twins(Member& old, Member& twin) {
  const Roster& roster = old.roster();
  Membership& membership = *twin.membership();
  const View view = old.membership() ? *old.membership()->view() : View::first(roster.size());
  std::vector<int> awaited;
  for (int peer = 0; peer < roster.size(); ++peer) {
    if (peer == roster.rank) continue;
    view.find(peer) != nullptr ? awaited.push_back(peer) : membership.presume_dead(peer);
  }

  std::vector<int> silent;
  for (Stopwatch stopwatch; !awaited.empty();) {
    const Outcomes outcomes = ask_each(old, std::exchange(awaited, {}));
    refuse_if_fenced(old);
    std::vector<int> running;
    for (const auto& [peer, outcome] : outcomes) {
      if (outcome.kind == Outcome::Kind::gone) membership.presume_dead(peer);
      if (outcome.kind == Outcome::Kind::silent) silent.push_back(peer);
      if (outcome.kind != Outcome::Kind::answered) continue;
      if (outcome.reply.report.shrinks > old.shrinks()) {
        throw Failure(TUTTI_PEER_LOST,
                      fmt::format("{} is fenced: the other ranks have shrunk the communicator "
                                  "without it",
                                  roster.describe(roster.rank)));
      }
      running.push_back(peer);
    }
    for (const auto& [peer, outcome] : ask_each(twin, running)) {
      if (outcome.kind != Outcome::Kind::answered) awaited.push_back(peer);
    }
    if (awaited.empty()) break;
    const double waited = stopwatch.read();
    if (waited >= old.settings().timeout) {
      throw Failure(TUTTI_TIMEOUT,
                    fmt::format("shrink timed out after {} s: {} is running, but has not called it",
                                old.settings().timeout, roster.describe(awaited.front())));
    }
    heed_interrupt(old);
    poll_for({}, std::min(nap_seconds, 0.001 + waited / 8));
  }
  for (const int peer : silent) membership.call_for_change(0, peer);
}

}  // namespace

Communicator* shrink(Communicator& parent, const Config* config) {
  parent.refuse_if_inherited();
  Member& old = parent.member();
  refuse_if_fenced(old);
  const Settings wanted = old.settings().overridden_by(config);
  Settings settings = old.settings();
  settings.survive = true;
  settings.verbosity = TUTTI_LOG_ERROR;
  settings.trace.clear();
  Roster roster = old.roster();
  roster.id = mix(mix(roster.id, "shrink"), old.shrinks());
  roster.door = {};

  Service& service = *parent.service();
  const auto member = std::make_shared<Member>(service, std::move(roster), std::move(settings));
  service.open(member);
  try {
    await_twins(old, *member);
  } catch (const std::exception&) {
    service.close(*member);
    throw;
  }
  const auto destroy = [](Communicator* twin) {
    // A failure of the twin has either ended the split, or has come too late to matter.
    try {
      twin->destroy();
    } catch (const Failure&) {  // NOLINT(bugprone-empty-catch)
    }
  };
  const std::unique_ptr<Communicator, decltype(destroy)> twin(
      Communicator::create(parent.service(), member));
  Communicator* const part = split(*twin, 0, 0, wanted);
  old.count_shrink();
  return part;
}

}  // namespace tutti
