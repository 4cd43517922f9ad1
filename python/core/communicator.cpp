#include "python/core/communicator.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "python/core/callback_queue.hpp"

namespace tutti::python {

bool Work::ends_within(double seconds) {
  Communicator& owner = posted_->owner;
  if (!posted_->has_ended()) {
    const Communicator::CallGuard guard(owner.active_calls_);
    int done = 0;
    const tutti_status status = call_without_gil([&] {
      return seconds == 0 ? tutti_work_test(posted_->handle, &done)
                          : tutti_work_wait_for(posted_->handle, seconds, &done);
    });
    if (PyErr_Occurred() != nullptr && status != TUTTI_OK) {
      // The handler's exception stands for the failure that it has caused.
      posted_->is_seen = true;
      owner.mark_failure_seen();
    }
    check(done != 0 ? TUTTI_OK : status);
    if (done == 0) return false;
    posted_->record(status);
  }
  if (any_has_ended) release_ended();
  return true;
}

bool Work::wait(std::optional<double> seconds) {
  if (!ends_within(seconds.value_or(INFINITY))) return false;
  if (!posted_->has_failed()) return true;
  set_seen(true);
  posted_->owner.mark_failure_seen();
  fail(posted_->outcome());
}

nb::object Work::error() {
  return ends_within(0) && posted_->has_failed() ? error_for(posted_->outcome()) : nb::none();
}

void Work::set_seen(bool seen) {
  posted_->is_seen = seen;
  if (posted_->buffers.is_valid()) return;  // `release` has yet to look at it
  posted_->owner.posted_.emplace(posted_->number, posted_);
  posted_->owner.release(*posted_);
}

void Work::leave_on_stream() {
  posted_->is_left_on_stream = true;
  posted_->watch();
}

void Work::notify(uintptr_t token) {
  check(call_without_gil(
      [&] { return tutti_work_on_done(posted_->handle, enqueue_completion, as_context(token)); }));
}

std::vector<int32_t> Work::active() {
  if (posted_->is_captured) {
    fail(TUTTI_INVALID_ARGUMENT,
         "a captured call has a mask for each replay; pass it an array on the GPU as `active`");
  }
  std::vector<int32_t> mask(posted_->owner.size);
  check(call_without_gil([&] { return tutti_work_active(posted_->handle, mask.data()); }));
  return mask;
}

nb::object Communicator::track(tutti_work* handle, nb::object buffers) {
  const auto posted = std::make_shared<PostedOp>(*this, ++posts_, handle, std::move(buffers));
  posted_.emplace_hint(posted_.end(), posted->number, posted);
  if (closed()) posted->watch();  // by another thread, during the post
  return nb::cast(new Work(nb::find(this), posted), nb::rv_policy::take_ownership);
}

std::shared_ptr<PostedOp> Communicator::last_running() {
  run_pending_phases();
  for (const auto& [number, posted] : std::views::reverse(posted_)) {
    if (posted->kind == OpKind::collective) return posted->has_ended() ? nullptr : posted;
  }
  return nullptr;
}

void Communicator::release(PostedOp& posted) {
  // Freeing a buffer may run any code, so that comes last.
  const nb::object buffers = std::move(posted.buffers);
  if (!posted.has_failed() || posted.is_seen) posted_.erase(uint64_t{posted.number});
}

tutti_status Communicator::multi_phase_call(
    const std::function<tutti_status(tutti_comm*)>& function) {
  if (!on_main_thread()) return ordered_call(function);
  run_pending_phases();
  const CallGuard guard(*this);
  const BackgroundCall call([&] { return function(comm_); });
  pending_phases_ = [&] {
    if (!call.wait(INFINITY) || PyErr_Occurred() != nullptr) throw nb::python_error();
  };
  const tutti_status status = call.join();
  pending_phases_ = {};
  return after_call(status);
}

void Communicator::set_pending_phases(std::function<void()> phases) {
  if (on_main_thread()) pending_phases_ = std::move(phases);
}

bool Communicator::has_failed() {
  const CallGuard guard(*this);
  // The caller may be about to raise this thread's last error, which the query would overwrite.
  const std::string text = tutti_last_error();
  const int blamed = tutti_last_error_rank();
  const tutti_status status = [&] {
    const WithoutGil without_gil;
    return tutti_comm_status(comm_);
  }();
  tutti_set_last_failure(text.c_str(), blamed, 0);
  return status != TUTTI_OK;
}

void Communicator::check_streams() {
  const auto found = std::ranges::find_if(posted_, [](const auto& entry) {
    const PostedOp& posted = *entry.second;
    return posted.is_left_on_stream && posted.has_failed() && !posted.is_seen;
  });
  if (found != posted_.end()) Work(nb::find(this), found->second).wait(0);
}

void Communicator::mark_failure_seen() {
  failure_seen_ = failure_seen_ || closed() || has_failed();
}

}  // namespace tutti::python
