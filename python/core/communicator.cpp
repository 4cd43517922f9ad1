#include "python/core/communicator.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "python/core/mailbox.hpp"

namespace tutti::python {

Work::~Work() {
  // Only a communicator that was left open lets go of running work. Its buffers must stay for good.
  static_cast<void>(buffers_.release());
  tutti_work_release(handle_);
}

std::pair<tutti_status, bool> Work::poll(double seconds) {
  int done = 0;
  const tutti_status status = unlocked([&] {
    return seconds == 0 ? tutti_work_test(handle_, &done)
                        : tutti_work_wait_for(handle_, seconds, &done);
  });
  return {status, done != 0};
}

bool Work::wait(std::optional<double> seconds) {
  const auto [status, done] = poll(seconds.value_or(INFINITY));
  // Freeing a buffer may run any code, so that comes after the failure's text has been read.
  const nb::object unused = done ? std::move(buffers_) : nb::object();
  check(status);
  return done;
}

bool Work::ends_within(double seconds) {
  const bool done = !buffers_.is_valid() || poll(seconds).second;
  const nb::object unused = done ? std::move(buffers_) : nb::object();
  check(TUTTI_OK);
  return done;
}

void Work::notify(uintptr_t token) {
  check(unlocked([&] { return tutti_work_on_done(handle_, deliver, as_context(token)); }));
}

std::vector<int32_t> Work::active() {
  std::vector<int32_t> mask(ranks_);
  check(unlocked([&] { return tutti_work_active(handle_, mask.data()); }));
  return mask;
}

nb::object Communicator::track(tutti_work* handle, nb::object buffers) {
  auto* work = new Work(handle, size, std::move(buffers));
  return posted_.emplace_back(nb::cast(work, nb::rv_policy::take_ownership));
}

// Sweeps only when the list has doubled, so that a post costs the same however much is running.
void Communicator::forget_ended_work() {
  if (posted_.size() < next_sweep_) return;
  for (nb::object& work : std::exchange(posted_, {})) {
    if (!nb::cast<Work&>(work).ends_within(0)) posted_.push_back(std::move(work));
  }
  next_sweep_ = 2 * posted_.size() + 1;
}

void Communicator::close() {
  closed_ = true;
  // A handler cannot wait for the call that it interrupts, and a forked child owns nothing.
  if (in_signal_handler() || getpid() != process_) return;
  while (users_ > 0) {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    const WithoutGil without_gil;
    usleep(1000);
  }
  tutti_comm* comm = std::exchange(comm_, nullptr);
  if (comm == nullptr) return;
  tutti_status status = TUTTI_OK;
  std::string text;
  const auto destroy = [&](auto function, auto* object) {
    const tutti_status its = unlocked([&] { return function(object); });
    if (its != TUTTI_OK) std::tie(status, text) = std::pair(its, tutti_last_error());
  };
  if (fused != nullptr) destroy(destroy_fused, fused);
  if (!fused_is_unchecked) status = TUTTI_OK;
  destroy(tutti_comm_destroy, comm);
  for (const nb::object& work : std::exchange(posted_, {})) nb::cast<Work&>(work).ends_within(0);
  check(TUTTI_OK);
  if (status != TUTTI_OK) fail(status, text);
}

void Communicator::close_if_settled(double seconds) {
  using Clock = std::chrono::steady_clock;
  if (getpid() != process_) return;
  const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
  for (const nb::object& work : std::vector(posted_)) {
    const std::chrono::duration<double> left = deadline - Clock::now();
    if (!nb::cast<Work&>(work).ends_within(std::max(left.count(), 0.0))) return;
  }
  if (users_ == 0) close();
}

}  // namespace tutti::python
