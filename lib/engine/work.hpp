// What a work handle points to: one operation or a batch of them, and their outcome. Works are
// reused with their storage, so that a repeated call allocates nothing.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "lib/control/protocol.hpp"
#include "lib/engine/operation.hpp"
#include "tutti/transport.hpp"

namespace tutti {

class Communicator;
class WorkPool;

class Work {
 public:
  explicit Work(WorkPool& pool) : pool_(pool) {}

  // Before it starts. These copy the label and the lists of blocks.
  void add(const Operation& operation);
  void add(const Transfer& transfer);
  // From now on it has a part for each transfer, and one for all its collectives.
  void start();

  [[nodiscard]] std::span<const Operation> operations() const { return operations_; }
  [[nodiscard]] std::span<const Transfer> transfers() const { return transfers_; }
  // The size of the buffers, roughly.
  [[nodiscard]] size_t bytes() const { return bytes_; }
  [[nodiscard]] Communicator& communicator() const { return *communicator_; }

  // The last part runs the callbacks, and may be the end of the work's life.
  void finish_part(Traffic traffic, const Failure* failure);
  [[nodiscard]] bool is_done(Traffic traffic) const { return parts_[size_t(traffic)] == 0; }
  [[nodiscard]] bool is_done() const {
    return is_done(Traffic::collective) && is_done(Traffic::point_to_point);
  }
  // Once it is done: the first failure of a part.
  [[nodiscard]] const std::optional<Failure>& failure() const { return failure_; }
  void on_done(tutti_callback callback, void* context);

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
  void call(const Callback& callback) const;

  WorkPool& pool_;
  std::shared_ptr<Communicator> communicator_;  // It owns the pool.
  std::atomic<int> references_ = 0;             // The handle, and the lanes together.
  std::vector<Operation> operations_;
  std::vector<Transfer> transfers_;
  std::deque<Storage> storage_;
  size_t bytes_ = 0;

  std::mutex mutex_;
  std::array<std::atomic<size_t>, 2> parts_{};
  std::optional<Failure> failure_;
  std::vector<Callback> callbacks_;
};

struct ReleaseWork {
  void operator()(Work* work) const { work->release(); }
};
using WorkHandle = std::unique_ptr<Work, ReleaseWork>;

class WorkPool {
 public:
  WorkPool() { spare_.reserve(max_spare); }

  WorkHandle take(std::shared_ptr<Communicator> owner);
  void give_back(Work* work);

 private:
  static constexpr size_t max_spare = 256;

  std::mutex mutex_;
  std::vector<std::unique_ptr<Work>> spare_;
};

}  // namespace tutti
