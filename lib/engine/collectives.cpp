#include "lib/engine/collectives.hpp"

#include "lib/base/log.hpp"

namespace tutti {
namespace {

constexpr double warning_seconds = 30;

}  // namespace

CollectiveLane::CollectiveLane(Member& member, const Cluster& cluster)
    : Lane(member, Traffic::collective, cluster.crowding > 1),
      repertoire_(cluster, member.roster().rank, member.settings()),
      executor_(links_, member.roster().size()) {}

CollectiveLane::Result CollectiveLane::run(const Operation& operation) {
  if (!take_wheel_if_idle()) return Result::not_begun;
  bool done = false;
  try {
    current_ = &operation;
    if (!member_.failed()) {
      begin(operation);
      done = execute(&callers_backoff_);
    }
  } catch (const std::exception&) {
    member_.fail_here(current_failure());
  }
  done = done || see_through(operation);
  leave_wheel();
  return done ? Result::done : Result::failed;
}

// Returns whether the operation succeeded.
[[gnu::noinline]] bool CollectiveLane::see_through(const Operation& operation) {
  drive([&] { return current_ != &operation; }, callers_backoff_);
  return !discarded_;
}

bool CollectiveLane::advance() {
  if (current_ != nullptr && work_ == nullptr) return execute(nullptr) || executor_.moved();
  for (bool moved = false;; moved = true) {
    if (work_ == nullptr) {
      work_ = take_posted();
      if (work_ == nullptr) return moved;
      if (work_->is_on_device()) {
        enter_in_history(*work_);
        finish_part(*std::exchange(work_, nullptr), nullptr);
        continue;
      }
      remaining_ = work_->operations();
    }
    if (current_ == nullptr) begin(fusion_.begin(remaining_));
    if (!execute(nullptr)) return moved || executor_.moved();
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
  executor_.start(operation, repertoire_.find(operation.call), signature);
}

// Returns whether the current operation is done.
[[gnu::always_inline]] inline bool CollectiveLane::execute(Backoff* backoff) {
  try {
    if (executor_.advance(backoff)) {
      end();
      return true;
    }
    if (executor_.moved()) stall_.reset();
    if (trace_) trace_->note_progress(executor_.moved(), executor_.culprit());
  } catch (const BadMessage& bad) {
    member_.fail(explain(bad));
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
  if (const std::optional<int> lost = executor_.find_lost_peer()) {
    return member_.fail(watch_.lost(*lost, current_call(), links_[*lost]->why_closed()));
  }
  if (!stall_) stall_ = Stall{now()};
  const int peer = executor_.culprit();
  const bool linked = links_[peer] != nullptr;
  has_waited_ = true;
  member_.set_awaited(peer, stall_->since);
  if (std::optional<std::string> how = watch_.check(peer, stall_->since, linked)) {
    return member_.fail(watch_.lost(peer, current_call(), std::move(*how)));
  }

  const double waited = stall_->stopwatch.read();
  if (!linked && waited >= nap_seconds) links_.request(peer);
  const auto report = [&](std::string_view verb, double seconds) {
    const Roster& roster = member_.roster();
    return fmt::format("{} {} {} s in {}: {}", roster.describe(roster.rank), verb, seconds,
                       current_call(), watch_.find_straggler(peer));
  };
  if (waited >= current_->timeout) {
    member_.fail({TUTTI_TIMEOUT, report("timed out after", current_->timeout)});
  } else if (waited >= warning_seconds && !std::exchange(has_warned_, true)) {
    log(member_.settings().verbosity, TUTTI_LOG_WARN, report("has waited", warning_seconds));
  }
}

Failure CollectiveLane::explain(const BadMessage& bad) {
  links_.stop_reading();
  const std::string call = current_call();
  const int rank = member_.roster().rank;
  if (bad.kind == BadMessage::Kind::withdrawn) return watch_.lost(bad.peer, call);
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
  if (trace_) trace_->end_call();
  if (work_ != nullptr) finish_part(*std::exchange(work_, nullptr), &cause);
  while (Work* work = take_posted()) finish_part(*work, &later);
}

}  // namespace tutti
