// What an ncclComm_t is: a tutti_comm, and the state that NCCL's API gives it beyond that.
#pragma once

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <list>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "compat/nccl/driver.hpp"
#include "compat/nccl/errors.hpp"

namespace tutti::nccl {

// The scalar of a premultiplied sum.
struct Scalar {
  ncclDataType_t type = ncclNumTypes;  // ncclNumTypes for any other operator.
  const void* address = nullptr;       // If null, `value` holds the element.
  uint64_t value = 0;
};

struct Registration {
  void* memory;
};

class Comm {
 public:
  // The result is in init until `open` or `retire`.
  static Comm& create(int device, bool blocks);
  // Refuses a handle that is not one of this library's, or that has been destroyed.
  static Comm& of(ncclComm_t handle) {
    if (handle == nullptr || handle->magic_ != live_magic) refuse_handle(handle);
    return *handle;
  }
  // Those that this process has opened and no call is using.
  static std::vector<Comm*> idle_ones();

  // Keeps the tutti_comm from being destroyed, as another thread's ncclCommAbort would.
  class Use {
   public:
    explicit Use(Comm& comm) : comm_(&comm) {
      if (!comm.try_use()) comm.refuse_use();
    }
    Use(Use&& other) noexcept : comm_(std::exchange(other.comm_, nullptr)) {}
    ~Use() {
      if (comm_ != nullptr) --comm_->users_;
    }
    [[nodiscard]] tutti_comm* get() const { return comm_->comm_; }

   private:
    Comm* comm_;
  };

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] bool blocks() const { return blocks_; }
  // Waits for the tasks that have begun, and refuses a communicator whose init has not succeeded.
  Comm& ready() {
    if (tasks_ != 0 || state_ == State::in_init) await_ready();
    return *this;
  }

  void open(tutti_comm* comm);
  // Finishes the calls that were made, and destroys the tutti_comm. It may be called again.
  void close();
  // Ends the handle's life.
  void retire();
  // From half a second after this on, whatever waits for the communicator gives up.
  void begin_abort();
  // If that time has come, fails the communicator on every rank. Only a task may call it.
  bool give_up_if_due();
  // Fails the calls in flight on every rank.
  void revoke();
  [[nodiscard]] bool is_revoked() const { return is_revoked_; }
  // The program has gone on with a part, so it has no use for this communicator's failure.
  void set_shrunk() { is_shrunk_ = true; }
  [[nodiscard]] bool is_shrunk() const { return is_shrunk_; }

  void begin_task();
  void end_task(const std::optional<Error>& error);
  void await_tasks();
  // For an error that tutti would keep to one message. In NCCL it ends the communicator.
  void fail(const Error& error);
  // Throws the communicator's error, if it has one.
  ncclResult_t async_result();

  ncclRedOp_t add_premultiplied_sum(Scalar scalar);
  Scalar scalar_of(ncclRedOp_t op);
  void remove_premultiplied_sum(ncclRedOp_t op);
  Registration* add_registration(void* memory, size_t bytes);
  void remove_registration(Registration* registration);

  // NCCL lets one thread at a time make a communicator's operations, and only that one uses these.
  tutti_batch* batch();
  void discard_batch();
  SideStream& side_stream();
  // An empty message has no buffer to show its kind of memory, so it takes that of an earlier call.
  std::optional<tutti_memory>& memory_of_last_call() { return memory_of_last_call_; }

 private:
  enum class State : uint8_t { in_init, open, closed };
  using Clock = std::chrono::steady_clock;
  static constexpr uint64_t live_magic = 0x6c63636e69747574;
  static constexpr uint64_t retired_magic = ~live_magic;

  Comm(int device, bool blocks) : device_(device), blocks_(blocks) {}
  [[noreturn]] static void refuse_handle(ncclComm_t handle);
  [[noreturn]] void refuse_use();
  void await_ready();
  // `close` sets the state and then reads the count, so one of the two sees the other.
  bool try_use() {
    ++users_;
    if (state_ == State::open) return true;
    --users_;
    return false;
  }

  // It lies first, where NCCL looks for its own, so each library refuses the other's handles.
  std::atomic<uint64_t> magic_ = live_magic;
  std::atomic<State> state_ = State::in_init;
  std::atomic<int> users_ = 0;
  std::atomic<int> tasks_ = 0;
  std::atomic<bool> is_revoked_ = false;
  std::atomic<bool> is_shrunk_ = false;
  std::atomic<Clock::time_point> gives_up_at_ = Clock::time_point::max();
  const int device_;
  const bool blocks_;
  const pid_t process_ = getpid();
  tutti_comm* comm_ = nullptr;
  int rank_ = 0;
  int size_ = 0;
  tutti_batch* batch_ = nullptr;
  std::optional<SideStream> side_stream_;
  std::optional<tutti_memory> memory_of_last_call_;

  std::mutex mutex_;  // For the rest.
  std::condition_variable task_ended_;
  std::optional<Error> error_;       // From `fail`.
  std::optional<Error> task_error_;  // Of the latest task.
  std::map<int, Scalar> scalars_;
  std::list<Registration> registrations_;
};

}  // namespace tutti::nccl
