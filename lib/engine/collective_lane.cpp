#include "lib/engine/collective_lane.hpp"

#include "lib/os/log.hpp"

namespace tutti {

CollectiveLane::CollectiveLane(Member& member, const Cluster& cluster)
    : Lane(member, Traffic::collective, cluster.crowding > 1),
      repertoire_(cluster, member.roster().rank, member.settings()),
      executor_(links_) {
  if (member.membership() == nullptr) return;
  survival_ = std::make_unique<Survival>(member, links_, repertoire_, executor_);
}

CollectiveLane::Result CollectiveLane::run(const Operation& operation) {
  if (!take_wheel_if_idle()) return Result::not_begun;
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
  if (survival_ && result == Result::done && survival_->failure()) [[unlikely]] {
    const Failure failure = *survival_->failure();
    leave_wheel();
    throw Failure(failure);
  }
  leave_wheel();
  return result;
}

[[gnu::noinline]] CollectiveLane::Result CollectiveLane::see_through(const Operation& operation) {
  drive([&] { return current_ != &operation; }, callers_backoff_);
  if (current_ != &operation) return leave_with(discarded_ ? Result::failed : Result::done);

  // The interrupt callback is due. From here on any driver may finish the operation.
  Completion completion;
  completion_ = &completion;
  add_part();
  leave_wheel();
  ask_interrupt();
  wait_until([&] { return completion.is_done.load(); }, forever);
  if (completion.failure) throw Failure(*completion.failure);
  return completion.discarded ? Result::failed : Result::done;
}

void CollectiveLane::complete(bool discarded) {
  if (completion_ == nullptr) return;
  completion_->discarded = discarded;
  if (survival_ && !discarded) completion_->failure = survival_->failure();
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
    if (current_ == nullptr) begin(fusion_.begin(remaining_));
    if (!execute(nullptr)) return advanced || moved();
    if (survival_) work_->record(survival_->active(), survival_->failure());
    remaining_ = remaining_.subspan(fusion_.end());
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
  if (survival_) return survival_->start(operation, signature);
  executor_.start(operation, repertoire_.find(operation.call), signature);
}

// Returns whether the current operation is done.
[[gnu::always_inline]] inline bool CollectiveLane::execute(Backoff* backoff) {
  try {
    if (survival_ ? survival_->advance(backoff) : executor_.advance(backoff)) {
      end();
      return true;
    }
    if (moved()) stall_.reset();
    if (trace_ && !is_recovering()) trace_->note_progress(moved(), executor_.culprit());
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

void CollectiveLane::examine() {
  if (current_ == nullptr) return;
  if (!stall_) stall_ = Stall{now()};
  has_waited_ = true;
  if (survival_ && member_.membership()->interrupted()) return examine_recovery();
  if (const std::optional<int> lost = executor_.find_lost_peer()) {
    return lose(*lost, {links_[*lost]->why_closed(), false});
  }
  const int peer = executor_.culprit();
  const bool linked = links_[peer] != nullptr;
  if (survival_ && !linked && member_.membership()->is_dead(peer)) return lose(peer);
  member_.set_awaited(peer, stall_->since, work_ == nullptr || work_->is_awaited() || is_draining_);
  if (std::optional<Watch::Loss> loss = watch_.check(peer, stall_->since, linked)) {
    return lose(peer, std::move(*loss));
  }

  if (!linked && stall_->stopwatch.read() >= nap_seconds) links_.request(peer);
  judge_wait([&] { return ": " + watch_.find_straggler(peer) + watch_.find_deadlock(); });
}

void CollectiveLane::lose(int peer, Watch::Loss loss) {
  if (survival_) return survival_->give_up(loss.is_silent ? std::optional(peer) : std::nullopt);
  links_.stop_reading();
  if (loss.is_silent) member_.give_up_on(peer);
  member_.fail(watch_.lost(peer, current_call(), std::move(loss.how)));
}

// An agreement ends by itself, unless it has to wait for a silent rank beyond the call's timeout.
void CollectiveLane::examine_recovery() {
  judge_wait([&] {
    return ", as the ranks agreed on who is lost: " +
           watch_.find_silent(member_.membership()->view()->ranks());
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
  return watch_.differs(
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
