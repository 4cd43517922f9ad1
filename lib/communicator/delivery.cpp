#include "lib/communicator/delivery.hpp"

#include "lib/os/log.hpp"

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

std::optional<Failure> await_delivery(Member& member, std::span<Lane* const> lanes) {
  const Settings& settings = member.settings();
  const Roster& roster = member.roster();
  const double since = now();
  Watchdog watch(member);
  Stopwatch stopwatch;
  std::set<int> settled;  // The peers that are no longer waited for.
  std::optional<Failure> failure;
  bool has_warned = false;
  for (double pause = 50e-6; !member.failed(); pause = std::min(2 * pause, max_sleep_seconds)) {
    const std::optional<int> peer = find_undelivered(lanes, settled);
    if (!peer) break;
    const double waited = stopwatch.read();
    const auto describe = [&](std::string_view what, std::string_view more = "") {
      return fmt::format("{} {} in destroy: {} has not received all that was sent to it{}",
                         roster.describe(roster.rank), what, roster.describe(*peer), more);
    };
    const auto give_up = [&](tutti_status status, const std::string& text) {
      if (!failure) failure.emplace(status, text);
      settled.insert(*peer);
    };
    member.set_waits({{Wait::Kind::destroy, *peer, 0, true, false, waited, "destroy"}});

    const std::optional<Watchdog::Loss> loss = watch.check(*peer, since, false);
    const Report* report = watch.last_report(*peer, since);
    const Wait* collective = report == nullptr ? nullptr : report->collective_wait();
    if (loss ? watch.is_gone(*peer) : report != nullptr && report->leaving) {
      settled.insert(*peer);
    } else if (loss) {
      give_up(TUTTI_PEER_LOST, describe("gave up", "; " + loss->how));
    } else if (collective != nullptr && collective->blocks &&
               report->past.calls > member.history().calls()) {
      give_up(TUTTI_MISMATCH,
              describe("gave up", fmt::format(", and waits in {}, which rank {} has not made",
                                              report->past.last_call(), roster.rank)));
    } else if (waited >= settings.timeout) {
      give_up(TUTTI_TIMEOUT, describe(fmt::format("timed out after {} s", settings.timeout)));
    } else if (pause == max_sleep_seconds && settings.interrupt.requested()) {
      return Failure(TUTTI_ABORTED, describe("was interrupted"));
    } else {
      if (waited >= long_wait_seconds && !std::exchange(has_warned, true)) {
        log(settings.verbosity, TUTTI_LOG_WARN,
            describe(fmt::format("has waited {} s", long_wait_seconds), watch.find_deadlock()));
      }
      member.await_failure(pause);
    }
  }
  member.set_waits({});
  return failure;
}

}  // namespace tutti
