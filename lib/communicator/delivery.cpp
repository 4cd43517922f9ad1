#include "lib/communicator/delivery.hpp"

#include "lib/control/watchdog.hpp"

namespace tutti {
namespace {

std::optional<int> find_undelivered(std::span<Lane* const> lanes, const std::set<int>& but) {
  std::optional<int> found;
  for (Lane* lane : lanes) {
    const std::optional<int> peer = lane->find_undelivered(but);
    if (!found) found = peer;
  }
  return found;
}

}  // namespace

std::optional<Failure> await_delivery(ControlPlane& control, std::span<Lane* const> lanes) {
  const Roster& roster = control.roster();
  const double since = now();
  Watchdog watchdog(control.endpoint);
  Deadline deadline = control.deadline();
  std::set<int> settled;  // The peers that are no longer waited for.
  std::optional<Failure> failure;
  while (!control.failure.is_set()) {
    const std::optional<int> peer = find_undelivered(lanes, settled);
    if (!peer) break;
    control.waits.set_others(
        {{Wait::Kind::destroy, *peer, 0, true, false, deadline.waited(), "destroy"}});
    const auto describe = [&](std::string_view verb, const std::string& more) {
      return fmt::format("{} {} in destroy: {} has not received all that was sent to it{}",
                         roster.describe(roster.rank), verb, roster.describe(*peer), more);
    };
    const auto give_up = [&](const Failure& why) {
      if (!failure) failure = why;
      settled.insert(*peer);
    };

    const std::optional<Watchdog::Loss> loss = watchdog.check(*peer, since, false);
    const Report* report = watchdog.last_report(*peer, since);
    const Wait* collective = report == nullptr ? nullptr : report->collective_wait();
    if (loss ? watchdog.is_gone(*peer) : report != nullptr && report->leaving) {
      settled.insert(*peer);
    } else if (loss) {
      give_up({TUTTI_PEER_LOST, describe("gave up", "; " + loss->how), *peer});
    } else if (collective != nullptr && collective->blocks &&
               report->history.calls > control.history.calls()) {
      give_up({TUTTI_MISMATCH,
               describe("gave up", fmt::format(", and waits in {}, which rank {} has not made",
                                               report->history.last_call(), roster.rank))});
    } else if (const std::optional<Failure> over = deadline.check([&](std::string_view verb) {
                 const bool is_warning =
                     deadline.waited() >= long_wait_seconds && !deadline.expired();
                 return Blame{describe(verb, is_warning ? watchdog.find_deadlock() : ""), *peer};
               })) {
      if (over->status() == TUTTI_ABORTED) return over;
      give_up(*over);
    } else {
      control.endpoint.await_failure(deadline.pause_seconds());
    }
  }
  control.waits.set_others({});
  return failure;
}

}  // namespace tutti
