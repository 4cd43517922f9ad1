#include "lib/engine/stall_monitor.hpp"

namespace tutti {

void StallMonitor::check(double timeout, bool blocks, uint64_t gpu_calls) {
  if (!deadline_) {
    deadline_.emplace(timeout, Interrupt(), control_.settings.verbosity);
    since_ = now();
  }
  has_slept_ = true;
  // An agreement ends by itself, unless it has to wait for a silent rank beyond the call's timeout.
  if (const std::vector<int> ranks = executor_.agreeing_ranks(); !ranks.empty()) {
    return check_deadline(", as the ranks agreed on who is lost: ",
                          [&] { return watchdog_.find_silent(ranks); });
  }
  if (const std::optional<LinkId> lost = executor_.find_lost_link()) {
    const std::string why = links_[*lost] != nullptr ? links_[*lost]->why_closed() : "";
    // Survivors make the link again and repeat the call, so no error would tell of the fault.
    if (control_.settings.survive && !why.empty()) {
      warn_once(control_.settings.verbosity,
                fmt::format("the link of rank {} to {} broke: {}", control_.rank,
                            control_.roster().describe(lost->peer), why));
    }
    return on_loss(lost->peer, {why});
  }
  const LinkId link = executor_.awaited_link();
  const int peer = link.peer;
  if (peer < 0) return;
  const bool linked = links_[link] != nullptr;
  control_.waits.set_collective(traffic_, peer, since_, blocks);
  if (std::optional<Watchdog::Loss> loss = watchdog_.check(peer, since_, linked)) {
    return on_loss(peer, std::move(*loss));
  }
  if (const Report* report = watchdog_.last_report(peer, since_);
      report != nullptr && report->gpu_calls.count > gpu_calls &&
      report->gpu_calls.host_calls < control_.history.calls()) {
    return on_other_memory(peer);
  }
  if (!linked && deadline_->waited() >= max_sleep_seconds) links_.request(link);
  check_deadline(": ", [&] {
    Blame straggler = watchdog_.find_straggler(peer);
    straggler.text += watchdog_.find_deadlock();
    return straggler;
  });
}

void StallMonitor::check_deadline(std::string_view joint,
                                  const std::function<Blame()>& find_cause) {
  const auto describe = [&](std::string_view verb) {
    const auto [cause, rank] = find_cause();
    const std::string who = control_.roster().describe(control_.rank);
    return Blame{fmt::format("{} {} in {}{}{}", who, verb, current_call(), joint, cause), rank};
  };
  // std::cref keeps the std::function from allocating, which a wait must not do.
  if (const std::optional<Failure> failure = deadline_->check(std::cref(describe)))
    control_.failure.set(*failure);
}

void StallMonitor::on_loss(int peer, Watchdog::Loss loss) {
  if (!executor_.confirms_wait() || executor_.survive_loss(peer, loss.is_silent)) return;
  links_.stop_reading();
  if (loss.is_silent) control_.endpoint.reachability.give_up_on(peer);
  control_.failure.set(watchdog_.lost(peer, current_call(), std::move(loss.how)));
}

void StallMonitor::on_other_memory(int peer) {
  links_.stop_reading();
  control_.failure.set(
      {TUTTI_MISMATCH,
       fmt::format("{} differs: rank {} and rank {} have not made the same number of calls on CUDA "
                   "memory before it, so one took host memory where the other took CUDA memory",
                   current_call(), control_.rank, peer)});
}

void StallMonitor::on_bad_message(const BadMessage& bad) {
  if (bad.kind == BadMessage::Kind::withdrawn) return on_loss(bad.peer);
  if (bad.kind == BadMessage::Kind::other_memory) return on_other_memory(bad.peer);
  links_.stop_reading();
  const std::string call = current_call();
  if (bad.kind == BadMessage::Kind::other_count) {
    return control_.failure.set(
        {TUTTI_MISMATCH,
         fmt::format("{} differs: rank {} sends {} elements to rank {}, which expects {}", call,
                     bad.peer, bad.sent_count, control_.rank, bad.expected_count)});
  }
  control_.failure.set(watchdog_.differs(
      bad.peer, fmt::format("rank {} is in {}, but rank {} has sent it data of another call",
                            control_.rank, call, bad.peer)));
}

}  // namespace tutti
