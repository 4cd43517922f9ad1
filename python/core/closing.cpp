// How a communicator ends: by `close`, by garbage collection, or with the program. The library's
// destroy always runs in the background, so that Python can stop waiting for it.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>

#include "python/core/communicator.hpp"

namespace tutti::python {
namespace {

// The registered communicators, each with a Python reference. The list is never destroyed, since
// `finish_at_exit` reads it.
auto& communicators = *new std::vector<Communicator*>;

}  // namespace

nb::object Communicator::adopt(tutti_comm* comm) {
  if (comm == nullptr) return nb::none();
  communicators.push_back(new Communicator(comm));
  nb::object self = nb::cast(communicators.back(), nb::rv_policy::take_ownership);
  self.inc_ref();
  return self;
}

void Communicator::unregister() {
  if (std::erase(communicators, this) == 0) return;
  const nb::object self = nb::find(this);
  release_ended();
  // Another thread may be in the middle of releasing, and then needs the object to stay.
  const auto is_released = [](const auto& entry) { return !entry.second->buffers.is_valid(); };
  if (std::ranges::all_of(posted_, is_released)) self.dec_ref();
}

// Returns false in a forked child, which owns nothing.
bool Communicator::begin_closing() {
  closed_ = true;
  if (is_inherited()) return false;
  if (closing_) return true;
  // The library counts the failure of a watched operation as seen, which leaves it to
  // `unseen_failure`.
  for (const auto& [number, posted] : posted_) posted->watch();
  closing_.emplace([this] {
    while (active_calls_ > 0) usleep(1000);
    const tutti_status product = fused != nullptr ? destroy_fused(fused) : TUTTI_OK;
    // The status is read first: a timeout from before the destroy belongs to a call, and a later
    // one to the destroy itself.
    const Outcome before = Outcome::of_last_call(tutti_comm_status(comm_));
    had_failed_ = before.status != TUTTI_OK;
    const tutti_status status = tutti_comm_destroy(comm_);
    if (status != TUTTI_OK) return status;
    if (!had_failed_) return fused_is_unchecked ? product : TUTTI_OK;
    return before.restore();
  });
  return true;
}

std::optional<Outcome> Communicator::unseen_failure(bool raise_remote) const {
  if (failure_seen_) return std::nullopt;
  for (const auto& [number, posted] : posted_) {
    if (!posted->has_failed() || posted->is_seen) continue;
    // After the program's end, no code can read a receive's data, so its peer is free to leave.
    const bool is_unread = program_has_ended_ && posted->kind == OpKind::receive;
    if (!is_unread || posted->outcome().status != TUTTI_PEER_LOST) return posted->outcome();
  }
  if (!closing_ || !closing_->ends_within(0)) return std::nullopt;
  const Outcome& destroyed = closing_->outcome();
  // An abort, or the timeout of a call, has been seen by the rank where it happened. It has harmed
  // no call of this rank's, unless one was left on a stream.
  const bool is_remote =
      destroyed.status == TUTTI_ABORTED || (destroyed.status == TUTTI_TIMEOUT && had_failed_);
  if (destroyed.status == TUTTI_OK || (is_remote && !raise_remote && !uses_streams))
    return std::nullopt;
  return destroyed;
}

bool Communicator::close(bool may_block, bool raise_remote) {
  run_pending_phases();
  if (!begin_closing() || !closing_) return true;
  if (in_signal_handler() && active_calls_ > 0) {
    // The destroy waits for the interrupted call, which goes on only once the handler has returned.
    running_handler->has_closed = true;
    return true;
  }
  bool ended = closing_->wait(grace_seconds);
  while (!ended && may_block && PyErr_Occurred() == nullptr) {
    if (runs_only([](const PostedOp& posted) { return posted.is_seen; })) return true;
    ended = closing_->wait(0.1);
  }
  if (PyErr_Occurred() != nullptr) {
    nb::python_error interruption;
    force_close(0);
    throw std::move(interruption);
  }
  if (!ended) return false;
  const std::optional failure = unseen_failure(raise_remote);
  failure_seen_ = true;
  unregister();
  if (failure) fail(*failure);
  return true;
}

void Communicator::force_close(double seconds) {
  failure_seen_ = true;
  if (!begin_closing() || !closing_) return;
  const bool can_wait = !in_signal_handler() || active_calls_ == 0;
  if (can_wait) static_cast<void>(closing_->wait(seconds));
  closing_->interrupt();
  check(TUTTI_OK);
  if (can_wait && closing_->wait(grace_seconds)) unregister();
  check(TUTTI_OK);
}

void Communicator::close_in_background() {
  if (!begin_closing() || !closing_) return;
  // The collector may run anywhere, so a long wait here could deadlock the ranks.
  if (!closing_->ends_within(0)) {
    const WithoutGil without_gil;
    static_cast<void>(closing_->ends_within(grace_seconds));
  }
  const auto is_closed = [](const Communicator* other) {
    return other->closing_ && other->closing_->ends_within(0) && !other->unseen_failure(false);
  };
  for (;;) {
    const auto over = std::ranges::find_if(communicators, is_closed);
    if (over == communicators.end()) return;
    (*over)->unregister();
  }
}

// Whether some work is running, and all running work matches the predicate.
bool Communicator::runs_only(bool (*matches)(const PostedOp&)) const {
  bool any = false;
  for (const auto& [number, posted] : posted_) {
    if (posted->has_ended()) continue;
    if (!matches(*posted)) return false;
    any = true;
  }
  return any;
}

// Whether all that remains is work that the program has abandoned, a receive that nothing may ever
// match, or a daemon thread's call.
bool Communicator::may_never_close() const {
  const auto has_ended = [](const auto& entry) { return entry.second->has_ended(); };
  if (active_calls_ > 0 && std::ranges::all_of(posted_, has_ended)) return true;
  return runs_only(
      [](const PostedOp& posted) { return posted.is_seen || posted.kind == OpKind::receive; });
}

void Communicator::close_all_at_exit() {
  using Clock = std::chrono::steady_clock;
  stop_releasing();
  std::erase_if(communicators, [](const Communicator* comm) { return comm->is_inherited(); });
  // Only the C library's exit knows the status, and can change it.
  on_exit(finish_at_exit, nullptr);
  std::vector<BackgroundCall> closings;
  for (Communicator* comm : communicators) {
    comm->begin_closing();
    comm->program_has_ended_ = true;
    if (comm->closing_) closings.push_back(*comm->closing_);
  }
  const Clock::time_point start = Clock::now();
  for (const BackgroundCall& closing : closings) {
    const std::chrono::duration<double> spent = Clock::now() - start;
    static_cast<void>(closing.wait(grace_seconds - spent.count()));
    check(TUTTI_OK);
  }
}

// Python has been finalized by now, and Ctrl-C kills the process. The arrays of running work are
// still held.
void Communicator::finish_at_exit(int status, void* /*context*/) {
  bool failed = false;
  for (const Communicator* comm : communicators) {
    if (comm->is_inherited() || !comm->closing_) continue;
    while (status == 0 && !comm->may_never_close() && !comm->closing_->ends_within(0.01)) {
    }
    if (const std::optional failure = comm->unseen_failure(false)) {
      std::fprintf(stderr, "tutti: rank %d exits with a failure that no call has raised: %s\n",
                   comm->rank, failure->text.c_str());
      failed = true;
    }
  }
  if (!failed || status != 0) return;
  std::fflush(nullptr);
  _exit(EXIT_FAILURE);
}

}  // namespace tutti::python
