// What a work handle points to: one operation or a batch of them, and their outcome. Works are
// reused with their storage, so that a repeated call allocates nothing.
#pragma once

#include <deque>

#include "lib/control/failure_state.hpp"
#include "lib/engine/operation.hpp"

namespace tutti {

class Communicator;
class WorkPool;
struct ReleaseWork;

class Work {
 public:
  explicit Work(WorkPool& pool) : pool_(pool) {}

  // These come before `start`, and copy the label and the lists of blocks.
  void add(const Operation& operation);
  void add(const Transfer& transfer);
  // The buffers are on a GPU. Each operation and each transfer is then a part in the GPU's lane.
  void put_on_device() { on_device_ = true; }
  // A batch takes its place among the rank's calls when it is posted.
  void set_gpu_calls(uint64_t count) {
    for (Operation& operation : operations_) operation.gpu_calls = count;
  }
  // From now on the work has a part for each transfer, and one for all its collectives.
  void start();

  [[nodiscard]] std::span<const Operation> operations() const { return operations_; }
  [[nodiscard]] std::span<const Transfer> transfers() const { return transfers_; }
  // The size of the buffers that the lanes move, roughly.
  [[nodiscard]] size_t bytes() const { return on_device_ ? 0 : bytes_; }
  [[nodiscard]] bool is_on_device() const { return on_device_; }

  [[nodiscard]] Communicator& communicator() const { return *communicator_; }

  // Whether a caller is blocked on the work, and whether that wait has a limit of its own. Only
  // timeouts and reports of long waits depend on this.
  enum class Waiter : uint8_t { none, limited, unlimited };
  void set_waiter(Waiter waiter) { waiter_.store(waiter, std::memory_order_relaxed); }
  [[nodiscard]] Waiter waiter() const { return waiter_.load(std::memory_order_relaxed); }
  [[nodiscard]] bool is_awaited() const { return waiter() != Waiter::none; }

  // For each collective of a communicator that survives.
  void record(Mask active, const std::optional<Failure>& failure);
  // The last part runs the callbacks, and may be the end of the work's life.
  void finish_part(Traffic traffic, const Failure* failure) { finish(size_t(traffic), failure); }

  [[nodiscard]] bool is_done(Traffic traffic) const { return parts_[size_t(traffic)] == 0; }
  [[nodiscard]] bool is_done() const {
    return is_done(Traffic::collective) && is_done(Traffic::point_to_point) &&
           is_done(Traffic::gpu);
  }
  // The next three are valid once the work is done. The failure is the first of any part.
  [[nodiscard]] const std::optional<Failure>& failure() const { return failure_; }
  // Whether that failure left the communicator usable.
  [[nodiscard]] bool failed_alone() const { return failed_alone_; }
  // The mask of the work's last collective, or null.
  [[nodiscard]] const Mask& active() const { return active_; }
  void on_done(tutti_callback callback, void* context);
  // The failure has been given to the user, so destroy need not return it.
  void mark_seen();

  // Another hold on a work that has been started.
  std::unique_ptr<Work, ReleaseWork> share();
  void release();

 private:
  friend class WorkPool;

  struct Storage {
    std::string label;
    std::vector<Block> blocks;
  };

  struct Callback {
    tutti_callback function;
    void* context;
  };

  Storage& store(std::string_view label);
  void finish(size_t place, const Failure* failure);
  void note_failure(const Failure& failure);
  void call(const Callback& callback);

  WorkPool& pool_;
  std::shared_ptr<Communicator> communicator_;  // Keeps the pool alive.
  std::atomic<int> references_ = 0;             // One for each handle, and one for all the lanes.
  std::vector<Operation> operations_;
  std::vector<Transfer> transfers_;
  std::deque<Storage> storage_;
  size_t bytes_ = 0;
  bool on_device_ = false;

  std::atomic<Waiter> waiter_ = Waiter::none;

  std::mutex mutex_;
  std::array<std::atomic<size_t>, 3> parts_{};
  std::optional<Failure> failure_;
  bool failed_alone_ = false;
  std::optional<std::list<const Work*>::iterator> unseen_entry_;  // Under the pool's mutex.
  Mask active_;
  std::vector<Callback> callbacks_;
};

struct ReleaseWork {
  void operator()(Work* work) const { work->release(); }
};
using WorkHandle = std::unique_ptr<Work, ReleaseWork>;

class WorkPool {
 public:
  explicit WorkPool(const FailureState* failure = nullptr) : failure_(failure) {
    spare_.reserve(max_spare);
  }
  ~WorkPool() { close(); }

  WorkHandle take(const std::shared_ptr<Communicator>& owner);
  // Lets go of the communicator, which a spare work may hold.
  void close();
  // The first failure of a work that no call has returned, and that no callback has been given.
  std::optional<Failure> unseen_failure();

 private:
  friend class Work;

  static constexpr size_t max_spare = 256;

  void give_back(Work* work);

  const FailureState* failure_;  // The communicator's.
  // The work that was released last, which needs no mutex and still holds its communicator. Once
  // the pool is closed, this is `&closed_` for good.
  std::atomic<Work*> latest_ = nullptr;
  Work closed_{*this};
  std::mutex mutex_;
  std::vector<std::unique_ptr<Work>> spare_;
  std::list<const Work*> unseen_;   // Works that have failed, and whose handles are still held.
  std::optional<Failure> dropped_;  // From the first such work whose handle was released.
};

}  // namespace tutti
