#include "compat/nccl/comm.hpp"

#include <algorithm>
#include <deque>
#include <set>
#include <thread>

#include "compat/nccl/abi.hpp"

namespace tutti::nccl {
namespace {

// ncclCommAbort is local, and programs use it to tear down. So a rank first gets this long to
// deliver what it has sent, and then its peers, which may still be in their last call, are not
// disturbed.
constexpr std::chrono::milliseconds abort_grace(500);
// A thread whose call was aborted may use the handle again. It then gets an error, unless this many
// more communicators have been destroyed.
constexpr size_t kept_handles = 256;

struct Handles {
  std::mutex mutex;
  std::set<Comm*> live;
  std::deque<Comm*> retired;
};

// It is never destroyed, since a static destructor may destroy a communicator.
Handles& handles = *new Handles;

}  // namespace

Comm& Comm::create(int device, bool blocks) {
  const std::lock_guard lock(handles.mutex);
  return **handles.live.insert(new Comm(device, blocks)).first;
}

std::vector<Comm*> Comm::idle_ones() {
  std::vector<Comm*> idle;
  const std::lock_guard lock(handles.mutex);
  std::ranges::copy_if(handles.live, std::back_inserter(idle), [](const Comm* comm) {
    return comm->process_ == getpid() && comm->state_ == State::open && comm->users_ == 0 &&
           comm->tasks_ == 0;
  });
  return idle;
}

void Comm::refuse_handle(ncclComm_t handle) {
  if (handle == nullptr) refuse("comm is null");
  if (handle->magic_ == retired_magic) refuse("comm has been destroyed or aborted");
  refuse("comm is not a communicator of tutti's; the process may hold a second NCCL");
}

void Comm::refuse_use() {
  if (state_ == State::in_init) throw Error(ncclInvalidUsage, "the init of comm has not ended");
  const bool is_aborted = gives_up_at_.load() != Clock::time_point::max();
  throw Error(ncclInvalidUsage, is_aborted ? "comm has been aborted" : "comm has been finalized");
}

void Comm::await_ready() {
  await_tasks();
  if (state_ != State::in_init) return;
  const std::lock_guard lock(mutex_);
  throw task_error_.value_or(Error(ncclInvalidUsage, "comm is used before its group has ended"));
}

void Comm::open(tutti_comm* comm) {
  comm_ = comm;
  rank_ = abi().comm_rank(comm);
  size_ = abi().comm_size(comm);
  state_ = State::open;
}

void Comm::close() {
  State expected = State::open;
  if (!state_.compare_exchange_strong(expected, State::closed)) return;
  // In a forked child, the threads that were counted do not exist.
  while (users_ != 0 && process_ == getpid()) {
    give_up_if_due();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  discard_batch();
  const tutti_status status = abi().comm_destroy(comm_);
  const bool is_aborted = gives_up_at_.load() != Clock::time_point::max();
  if (!is_aborted && !is_revoked_ && !is_shrunk_) check(status);
}

void Comm::retire() {
  if (magic_.exchange(retired_magic) == retired_magic) return;
  {
    const std::lock_guard lock(mutex_);
    for (const Registration& registration : std::exchange(registrations_, {}))
      abi().mem_deregister(registration.memory);
    side_stream_.reset();
  }
  const std::lock_guard lock(handles.mutex);
  handles.live.erase(this);
  handles.retired.push_back(this);
  if (handles.retired.size() <= kept_handles || handles.retired.front()->tasks_ != 0) return;
  delete handles.retired.front();
  handles.retired.pop_front();
}

void Comm::begin_abort() { gives_up_at_ = Clock::now() + abort_grace; }

bool Comm::give_up_if_due() {
  if (Clock::now() < gives_up_at_.load()) return false;
  if (comm_ != nullptr) abi().comm_abort(comm_, "the program called ncclCommAbort");
  return true;
}

void Comm::revoke() {
  const Use use(*this);
  is_revoked_ = true;
  check(abi().comm_abort(use.get(), "the program revoked the communicator"));
}

void Comm::begin_task() { ++tasks_; }

void Comm::end_task(const std::optional<Error>& error) {
  const std::lock_guard lock(mutex_);
  // A failed init stays the communicator's error.
  if (error || state_ != State::in_init) task_error_ = error;
  --tasks_;
  task_ended_.notify_all();
}

void Comm::await_tasks() {
  std::unique_lock lock(mutex_);
  task_ended_.wait(lock, [&] { return tasks_ == 0; });
}

void Comm::fail(const Error& error) {
  if (const std::lock_guard lock(mutex_); !error_) error_ = error;
  abi().comm_abort(comm_, error.what());
}

ncclResult_t Comm::async_result() {
  // PyTorch's watchdog keeps the first result that is no success, and then never asks again.
  if (tasks_ != 0 && !blocks_) return ncclInProgress;
  if (const std::lock_guard lock(mutex_); task_error_ || (error_ && !is_revoked_))
    throw Error(task_error_ ? *task_error_ : *error_);
  if (state_ == State::in_init) return ncclInProgress;
  if (is_revoked_ || !try_use()) return ncclSuccess;
  const tutti_status status = abi().comm_status(comm_);
  --users_;
  if (!is_revoked_) check(status);
  return ncclSuccess;
}

// The numbers are not used again, so an operator that was destroyed, or is another communicator's,
// is refused.
ncclRedOp_t Comm::add_premultiplied_sum(Scalar scalar) {
  static std::atomic<unsigned> made = 0;
  const std::lock_guard lock(mutex_);
  for (;;) {
    const int number = ncclNumOps + int(made++ % (INT_MAX - ncclNumOps));
    if (scalars_.emplace(number, scalar).second) return ncclRedOp_t(number);
  }
}

Scalar Comm::scalar_of(ncclRedOp_t op) {
  const std::lock_guard lock(mutex_);
  const auto found = scalars_.find(op);
  if (found == scalars_.end())
    refuse("op is {}, which is no operator of this communicator", int(op));
  return found->second;
}

void Comm::remove_premultiplied_sum(ncclRedOp_t op) {
  const std::lock_guard lock(mutex_);
  if (scalars_.erase(op) == 0)
    refuse("op is {}, which is no premultiplied sum of this communicator", int(op));
}

Registration* Comm::add_registration(void* memory, size_t bytes) {
  std::list<Registration> added{{memory}};
  check(abi().mem_register(memory, bytes, memory_of(memory)));
  const std::lock_guard lock(mutex_);
  registrations_.splice(registrations_.end(), added);
  return &registrations_.back();
}

// tutti_mem_free ends the registrations within its memory, so tutti may have forgotten this one.
void Comm::remove_registration(Registration* registration) {
  const std::lock_guard lock(mutex_);
  const auto found =
      std::ranges::find(registrations_, registration, [](Registration& one) { return &one; });
  if (found == registrations_.end()) refuse("the handle is not registered with this communicator");
  abi().mem_deregister(found->memory);
  registrations_.erase(found);
}

tutti_batch* Comm::batch() {
  if (batch_ == nullptr) check(abi().batch_create(comm_, &batch_));
  return batch_;
}

void Comm::discard_batch() { abi().batch_destroy(std::exchange(batch_, nullptr)); }

SideStream& Comm::side_stream() { return side_stream_ ? *side_stream_ : side_stream_.emplace(); }

}  // namespace tutti::nccl
