#include "python/core/communicator.hpp"

#include <cmath>
#include <ranges>

#include "python/core/mailbox.hpp"

namespace tutti::python {

bool Work::ends_within(double seconds) {
  Communicator& owner = posted_->owner;
  if (!posted_->has_ended()) {
    const Communicator::Use use(owner.users_);
    int done = 0;
    const tutti_status status = unlocked([&] {
      return seconds == 0 ? tutti_work_test(posted_->handle, &done)
                          : tutti_work_wait_for(posted_->handle, seconds, &done);
    });
    if (PyErr_Occurred() != nullptr && status != TUTTI_OK) {
      // The handler's exception stands for the failure that it has caused.
      posted_->is_seen = true;
      owner.note_failure();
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
  posted_->owner.note_failure();
  fail(posted_->outcome().status, posted_->outcome().text);
}

void Work::set_seen(bool seen) {
  posted_->is_seen = seen;
  if (posted_->buffers.is_valid()) return;  // `retire` has yet to look at it
  posted_->owner.posted_.emplace(posted_->number, posted_);
  posted_->owner.retire(*posted_);
}

void Work::notify(uintptr_t token) {
  check(unlocked([&] { return tutti_work_on_done(posted_->handle, deliver, as_context(token)); }));
}

std::vector<int32_t> Work::active() {
  std::vector<int32_t> mask(posted_->owner.size);
  check(unlocked([&] { return tutti_work_active(posted_->handle, mask.data()); }));
  return mask;
}

nb::object Communicator::track(tutti_work* handle, nb::object buffers) {
  const auto posted = std::make_shared<Posted>(*this, ++posts_, handle, std::move(buffers));
  posted_.emplace_hint(posted_.end(), posted->number, posted);
  if (closed()) posted->watch();  // by another thread, during the post
  return nb::cast(new Work(nb::find(this), posted), nb::rv_policy::take_ownership);
}

std::shared_ptr<Posted> Communicator::last_running() {
  finish_rounds();
  for (const auto& [number, posted] : std::views::reverse(posted_)) {
    if (posted->role == Role::collective) return posted->has_ended() ? nullptr : posted;
  }
  return nullptr;
}

void Communicator::retire(Posted& posted) {
  // Freeing a buffer may run any code, so that comes last.
  const nb::object buffers = std::move(posted.buffers);
  if (!posted.has_failed() || posted.is_seen) posted_.erase(uint64_t{posted.number});
}

tutti_status Communicator::attempt_rounds(
    const std::function<tutti_status(tutti_comm*)>& function) {
  if (!on_main_thread()) return attempt(function);
  finish_rounds();
  const Use use(*this);
  const BackgroundCall call([&] { return function(comm_); });
  remaining_rounds_ = [&] {
    if (!call.wait(INFINITY) || PyErr_Occurred() != nullptr) throw nb::python_error();
  };
  const tutti_status status = call.join();
  remaining_rounds_ = {};
  return noted(status);
}

void Communicator::set_remaining_rounds(std::function<void()> rounds) {
  if (on_main_thread()) remaining_rounds_ = std::move(rounds);
}

bool Communicator::has_failed() {
  const Use use(*this);
  const std::string last_error = tutti_last_error();
  const tutti_status status = [&] {
    const WithoutGil without_gil;
    return tutti_comm_status(comm_);
  }();
  tutti_set_last_error(last_error.c_str());
  return status != TUTTI_OK;
}

void Communicator::note_failure() { failure_seen_ = failure_seen_ || closed() || has_failed(); }

}  // namespace tutti::python
