#include "python/core/posted.hpp"

#include <pthread.h>

#include <mutex>

#include "python/core/communicator.hpp"

namespace tutti::python {

std::atomic<bool> any_has_ended = false;

namespace {

struct Ended {
  std::mutex mutex;  // It also guards each operation's actions.
  std::vector<Posted*> operations;
  bool python_runs = true;
};

// Never destroyed, since callbacks may come during the exit. A forked child starts with none.
Ended* ended = new Ended;
[[maybe_unused]] const int ended_renewal =
    pthread_atfork(nullptr, nullptr, [] { ended = new Ended; });

int release_when_idle(void* /*context*/) {
  release_ended();
  return 0;
}

}  // namespace

void Posted::watch() {
  if (ended_ || watched_) return;
  watched_ = tutti_work_on_done(handle, on_done, this) == TUTTI_OK;
}

void Posted::on_end(std::function<void(bool)> action) {
  if (const std::lock_guard lock(ended->mutex); !actions_taken_) {
    actions_.push_back(std::exchange(action, {}));
  }
  if (!action) return watch();
  const WithoutGil without_gil;
  while (!ended_) usleep(20);
  action(!has_failed());
}

void Posted::on_done(void* context, tutti_status status, const char* text) {
  auto& self = *static_cast<Posted*>(context);
  std::unique_lock lock(ended->mutex);
  self.actions_taken_ = true;
  lock.unlock();
  if (status != TUTTI_OK) self.outcome_ = {status, text};
  try {
    for (const auto& action : std::exchange(self.actions_, {})) {
      action(status == TUTTI_OK);
    }
  } catch (const std::exception& error) {
    self.outcome_ = {TUTTI_SYSTEM_ERROR, std::string("cannot copy an array: ") + error.what()};
  }
  lock.lock();
  ended->operations.push_back(&self);
  if (!any_has_ended.exchange(true) && ended->python_runs) {
    Py_AddPendingCall(release_when_idle, nullptr);
  }
  self.ended_ = true;
}

void Posted::record(tutti_status status) {
  if (watched_) {
    // The library calls work done before its callbacks have run.
    if (ended_) return;
    const WithoutGil without_gil;
    for (int tries = 0; !ended_; ++tries) tries < 100 ? sched_yield() : usleep(20);
  } else if (!ended_) {
    if (status != TUTTI_OK) outcome_ = {status, tutti_last_error()};
    actions_taken_ = ended_ = true;
    owner.retire(*this);
  }
}

void release_ended() {
  std::vector<Posted*> operations;
  {
    const std::lock_guard lock(ended->mutex);
    operations.swap(ended->operations);
    any_has_ended = false;
  }
  for (Posted* operation : operations) operation->owner.retire(*operation);
}

void stop_releasing() {
  const std::lock_guard lock(ended->mutex);
  ended->python_runs = false;
}

}  // namespace tutti::python
