#include "lib/engine/collective_lane.hpp"

#include "lib/os/log.hpp"

namespace tutti {

CollectiveLane::CollectiveLane(Member& member, const Cluster& cluster)
    : Lane(member, Traffic::collective, cluster.oversubscription > 1),
      plan_cache_(cluster, member.roster().rank, member.settings()),
      executor_(links_) {
  if (member.membership() == nullptr) return;
  commit_loop_ = std::make_unique<CommitLoop>(member, links_, plan_cache_, executor_);
}

CollectiveLane::Result CollectiveLane::run(const Operation& operation) {
  if (!try_drive_if_idle()) return Result::not_begun;
  bool done = false;
  try {
    invariant(std::exchange(current_, &operation) == nullptr, "an idle lane has no operation");
    if (!member_.failed()) {
      begin(operation);
      done = execute(&callers_backoff_);
    }
  } catch (const std::exception&) {
    member_.fail_here(current_failure());
  }
  return done ? leave_with(Result::done) : see_through(operation);
}

inline CollectiveLane::Result CollectiveLane::leave_with(Result result) {
  if (commit_loop_ && result == Result::done && commit_loop_->failure()) [[unlikely]] {
    const Failure failure = *commit_loop_->failure();
    stop_driving();
    throw Failure(failure);
  }
  stop_driving();
  return result;
}

[[gnu::noinline]] CollectiveLane::Result CollectiveLane::see_through(const Operation& operation) {
  drive([&] { return current_ != &operation; }, callers_backoff_);
  if (current_ != &operation) return leave_with(discarded_ ? Result::failed : Result::done);

  // The interrupt callback is due. From here on any driver may finish the operation.
  Completion completion;
  completion_ = &completion;
  add_part();
  stop_driving();
  ask_interrupt();
  wait_until([&] { return completion.is_done.load(); }, forever);
  if (completion.failure) throw Failure(*completion.failure);
  return completion.discarded ? Result::failed : Result::done;
}

void CollectiveLane::complete(bool discarded) {
  if (completion_ == nullptr) return;
  completion_->discarded = discarded;
  if (commit_loop_ && !discarded) completion_->failure = commit_loop_->failure();
  std::exchange(completion_, nullptr)->is_done = true;
  remove_part();
}

bool CollectiveLane::advance() {
  if (current_ != nullptr && work_ == nullptr) {
    if (!execute(nullptr)) return moved();
    complete(false);
    return true;
  }
  for (bool advanced = false;; advanced = true) {
    if (work_ == nullptr) {
      work_ = take_posted();
      if (work_ == nullptr) return advanced;
      if (work_->is_on_device()) {
        enter_in_history(*work_);
        finish_part(*std::exchange(work_, nullptr), nullptr);
        continue;
      }
      remaining_ = work_->operations();
    }
    if (current_ == nullptr) begin(coalescer_.begin(remaining_));
    if (!execute(nullptr)) return advanced || moved();
    if (commit_loop_) work_->record(commit_loop_->active(), commit_loop_->failure());
    remaining_ = remaining_.subspan(coalescer_.end());
    if (!remaining_.empty()) continue;
    // Whoever waits for this work should not be kept for the next.
    finish_part(*std::exchange(work_, nullptr), nullptr);
    return true;
  }
}

void CollectiveLane::enter_in_history(Work& work) {
  History& history = member_.history();
  work.set_first_call(history.calls() + 1);
  for (const Operation& operation : work.operations()) {
    history.begin(operation.call, operation.label);
    history.end();
  }
}

inline void CollectiveLane::begin(const Operation& operation) {
  current_ = &operation;
  if (trace_) trace_->begin_call(operation.call, operation.label);
  const uint64_t signature = member_.history().begin(operation.call, operation.label);
  if (commit_loop_) return commit_loop_->start(operation, signature);
  executor_.start(operation, plan_cache_.find(operation.call), signature);
}

// Returns whether the current operation is done.
[[gnu::always_inline]] inline bool CollectiveLane::execute(Backoff* backoff) {
  try {
    if (commit_loop_ ? commit_loop_->advance(backoff) : executor_.advance(backoff)) {
      end();
      return true;
    }
    if (moved()) stall_.reset();
    if (trace_ && !is_recovering()) trace_->note_progress(moved(), executor_.awaited_peer());
  } catch (const BadMessage& bad) {
    bad.kind == BadMessage::Kind::withdrawn ? lose(bad.peer) : member_.fail(explain(bad));
  }
  return false;
}

inline void CollectiveLane::end() {
  current_ = nullptr;
  member_.history().end();
  if (trace_) trace_->end_call();
  if (has_waited_) [[unlikely]] {
    member_.set_awaited(-1, 0);
    stall_.reset();
    has_waited_ = has_warned_ = false;
  }
}

bool CollectiveLane::awaits_message(int peer) const {
  return current_ != nullptr && executor_.need() == Need{Need::Kind::message, peer};
}

void CollectiveLane::check_stall() {
  if (current_ == nullptr) return;
  if (!stall_) stall_ = Stall{now()};
  has_waited_ = true;
  if (commit_loop_ && member_.membership()->interrupted()) return examine_recovery();
  if (const std::optional<int> lost = executor_.find_lost_peer()) {
    return lose(*lost, {links_[*lost]->why_closed(), false});
  }
  const int peer = executor_.awaited_peer();
  const bool linked = links_[peer] != nullptr;
  if (commit_loop_ && !linked && member_.membership()->is_dead(peer)) return lose(peer);
  member_.set_awaited(peer, stall_->since, work_ == nullptr || work_->is_awaited() || is_draining_);
  if (std::optional<Watchdog::Loss> loss = watchdog_.check(peer, stall_->since, linked)) {
    return lose(peer, std::move(*loss));
  }

  if (!linked && stall_->stopwatch.read() >= max_sleep_seconds) links_.request(peer);
  judge_wait([&] { return ": " + watchdog_.find_straggler(peer) + watchdog_.find_deadlock(); });
}

void CollectiveLane::lose(int peer, Watchdog::Loss loss) {
  if (commit_loop_)
    return commit_loop_->give_up(loss.is_silent ? std::optional(peer) : std::nullopt);
  links_.stop_reading();
  if (loss.is_silent) member_.give_up_on(peer);
  member_.fail(watchdog_.lost(peer, current_call(), std::move(loss.how)));
}

// An agreement ends by itself, unless it has to wait for a silent rank beyond the call's timeout.
void CollectiveLane::examine_recovery() {
  judge_wait([&] {
    return ", as the ranks agreed on who is lost: " +
           watchdog_.find_silent(member_.membership()->view()->ranks());
  });
}

// Ends the wait at the call's timeout, and logs it once before that. `cause` follows the call's
// name.
void CollectiveLane::judge_wait(const std::function<std::string()>& cause) {
  const auto report = [&](std::string_view verb, double seconds) {
    const Roster& roster = member_.roster();
    return fmt::format("{} {} {} s in {}{}", roster.describe(roster.rank), verb, seconds,
                       current_call(), cause());
  };
  const double waited = stall_->stopwatch.read();
  if (waited >= current_->timeout) {
    member_.fail({TUTTI_TIMEOUT, report("timed out after", current_->timeout)});
  } else if (waited >= long_wait_seconds && !std::exchange(has_warned_, true)) {
    log(member_.settings().verbosity, TUTTI_LOG_WARN, report("has waited", long_wait_seconds));
  }
}

Failure CollectiveLane::explain(const BadMessage& bad) {
  links_.stop_reading();
  const std::string call = current_call();
  const int rank = member_.roster().rank;
  if (bad.kind == BadMessage::Kind::other_count) {
    return {TUTTI_MISMATCH,
            fmt::format("{} differs: rank {} sends {} elements to rank {}, which expects {}", call,
                        bad.peer, bad.sent_count, rank, bad.expected_count)};
  }
  return watchdog_.differs(
      bad.peer, fmt::format("rank {} is in {}, but rank {} has sent it data of another call", rank,
                            call, bad.peer));
}

std::string CollectiveLane::current_call() const { return member_.history().past().last_call(); }

void CollectiveLane::discard(const Failure& cause) {
  const Failure later = failed_earlier(cause);
  const bool was_running = std::exchange(current_, nullptr) != nullptr;
  discarded_ |= was_running;
  complete(true);
  if (trace_) trace_->end_call();
  if (work_ != nullptr) finish_part(*std::exchange(work_, nullptr), &cause);
  while (Work* work = take_posted()) finish_part(*work, &later);
}

}  // namespace tutti
