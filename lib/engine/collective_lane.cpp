#include "lib/engine/collective_lane.hpp"

#include "lib/engine/commit_loop.hpp"
#include "lib/engine/signature.hpp"

namespace tutti {

CollectiveLane::CollectiveLane(ControlPlane& control, const ExecutorFactory& make_executor)
    : Lane(control, Traffic::collective),
      executor_(control.membership ? std::make_unique<CommitLoop>(control, Traffic::collective,
                                                                  links_, make_executor)
                                   : make_executor(links_, View::first(control.size).ranks())) {}

CollectiveLane::Result CollectiveLane::run(const Operation& operation) {
  if (!try_drive_if_idle()) return Result::not_begun;
  bool done = false;
  try {
    invariant(std::exchange(current_, &operation) == nullptr, "an idle lane has no operation");
    if (!control_.failure.is_set()) {
      begin(operation);
      done = execute(&callers_backoff_);
    }
  } catch (const std::exception&) {
    control_.failure.set_local(current_failure());
  }
  return done ? leave_with(Result::done) : finish_blocking(operation);
}

bool CollectiveLane::try_begin(Work& work) {
  const bool suits =
      !work.operations().empty() && work.transfers().empty() && work.bytes() <= small_work_bytes;
  if (!suits || !try_drive_if_idle(1)) return false;
  work_ = &work;
  remaining_ = work.operations();
  advance_or_fail();
  stop_driving();
  return true;
}

inline CollectiveLane::Result CollectiveLane::leave_with(Result result) {
  if (result == Result::done && executor_->failure()) [[unlikely]] {
    const Failure failure = *executor_->failure();
    stop_driving();
    throw Failure(failure);
  }
  stop_driving();
  return result;
}

[[gnu::noinline]] CollectiveLane::Result CollectiveLane::finish_blocking(
    const Operation& operation) {
  drive([&] { return current_ != &operation; }, callers_backoff_);
  if (current_ != &operation) return leave_with(discarded_ ? Result::failed : Result::done);

  // The interrupt callback is due. From here on any driver may finish the operation.
  Completion completion;
  completion_ = &completion;
  add_part();
  stop_driving();
  check_interrupt();
  wait_until([&] { return completion.is_done.load(); }, forever);
  if (completion.failure) throw Failure(*completion.failure);
  return completion.discarded ? Result::failed : Result::done;
}

void CollectiveLane::complete(bool discarded) {
  if (completion_ == nullptr) return;
  completion_->discarded = discarded;
  if (!discarded) completion_->failure = executor_->failure();
  std::exchange(completion_, nullptr)->is_done = true;
  remove_part();
}

bool CollectiveLane::advance(Backoff* backoff) {
  if (current_ != nullptr && work_ == nullptr) {
    if (!execute(backoff)) return executor_->moved();
    complete(false);
    return true;
  }
  for (bool advanced = false;; advanced = true) {
    if (work_ == nullptr) {
      work_ = take_posted();
      if (work_ == nullptr) return advanced;

      remaining_ = work_->operations();
    }
    if (current_ == nullptr) begin(coalescer_.begin(remaining_));
    if (!execute(backoff)) return advanced || executor_->moved();
    if (Mask mask = active()) work_->record(std::move(mask), executor_->failure());
    remaining_ = remaining_.subspan(coalescer_.end());
    if (!remaining_.empty()) continue;
    // Returning here lets a caller who waits for this work leave before the next one starts.
    finish_part(*std::exchange(work_, nullptr), nullptr);
    return true;
  }
}

inline void CollectiveLane::begin(const Operation& operation) {
  current_ = &operation;
  if (trace_) trace_->begin_call(operation.call, operation.label);
  const uint64_t signature = control_.history.begin(operation.call, operation.label);
  executor_->start(operation, with_gpu_calls(signature, operation.gpu_calls));
}

// Returns whether the current operation is done.
[[gnu::always_inline]] inline bool CollectiveLane::execute(Backoff* backoff) {
  try {
    if (executor_->advance(backoff)) {
      current_ = nullptr;
      control_.history.end();
      if (trace_) trace_->end_call();
      monitor_.on_call_end();
      return true;
    }
    if (executor_->moved()) monitor_.on_progress();
    if (trace_) trace_->note_progress(executor_->moved(), executor_->awaited_link().peer);
  } catch (const BadMessage& bad) {
    monitor_.on_bad_message(bad);
  }
  return false;
}

void CollectiveLane::check_stall() {
  if (current_ == nullptr) return;
  monitor_.check(current_->timeout, work_ == nullptr || work_->is_awaited() || is_draining_,
                 current_->gpu_calls);
}

bool CollectiveLane::discard(const Failure& cause) {
  const Failure later = failed_earlier(cause);
  discarded_ |= std::exchange(current_, nullptr) != nullptr;
  complete(true);
  if (trace_) trace_->end_call();
  if (work_ != nullptr) finish_part(*std::exchange(work_, nullptr), &cause);
  while (Work* work = take_posted()) finish_part(*work, &later);
  return true;
}

}  // namespace tutti
