#include "python/core/posted_op.hpp"

#include <pthread.h>

#include <mutex>

#include "python/core/communicator.hpp"

namespace tutti::python {

std::atomic<bool> any_has_ended = false;

namespace {

struct EndedQueue {
  std::mutex mutex;  // also guards each operation's actions
  std::vector<PostedOp*> operations;
  bool python_runs = true;
};

// The queue is never destroyed, since callbacks may come during exit. A forked child gets a new
// one.
EndedQueue* ended = new EndedQueue;
[[maybe_unused]] const int ended_fork_handler =
    pthread_atfork(nullptr, nullptr, [] { ended = new EndedQueue; });

int release_when_idle(void* /*context*/) {
  release_ended();
  return 0;
}

}  // namespace

void PostedOp::watch() {
  if (ended_ || watched_) return;
  watched_ = tutti_work_on_done(handle, on_done, this) == TUTTI_OK;
}

void PostedOp::on_end(std::function<void(bool)> action) {
  if (const std::lock_guard lock(ended->mutex); !actions_taken_) {
    actions_.push_back(std::exchange(action, {}));
  }
  if (!action) return watch();
  const WithoutGil without_gil;
  while (!ended_) usleep(20);
  action(!has_failed());
}

void PostedOp::on_done(void* context, tutti_status status, const char* text) {
  auto& self = *static_cast<PostedOp*>(context);
  std::unique_lock lock(ended->mutex);
  self.actions_taken_ = true;
  lock.unlock();
  if (status != TUTTI_OK) self.outcome_ = {status, text, tutti_last_error_rank()};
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

void PostedOp::record(tutti_status status) {
  if (watched_) {
    // The library reports work as done before its callbacks have run.
    if (ended_) return;
    const WithoutGil without_gil;
    for (int tries = 0; !ended_; ++tries) tries < 100 ? sched_yield() : usleep(20);
  } else if (!ended_) {
    outcome_ = Outcome::of_last_call(status);
    actions_taken_ = ended_ = true;
    owner.release(*this);
  }
}

void release_ended() {
  std::vector<PostedOp*> operations;
  {
    const std::lock_guard lock(ended->mutex);
    operations.swap(ended->operations);
    any_has_ended = false;
  }
  for (PostedOp* operation : operations) operation->owner.release(*operation);
}

void stop_releasing() {
  const std::lock_guard lock(ended->mutex);
  ended->python_runs = false;
}

}  // namespace tutti::python
