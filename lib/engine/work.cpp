#include "lib/engine/work.hpp"

#include "lib/os/callback.hpp"
#include "lib/os/invariant.hpp"
#include "lib/reduce/types.hpp"

namespace tutti {

Work::Storage& Work::store(std::string_view label) {
  const size_t index = operations_.size() + transfers_.size();
  Storage& storage = index < storage_.size() ? storage_[index] : storage_.emplace_back();
  storage.label = label;
  return storage;
}

void Work::add(const Operation& operation) {
  Storage& storage = store(operation.label);
  storage.blocks.assign(operation.ins.begin(), operation.ins.end());
  storage.blocks.insert(storage.blocks.end(), operation.outs.begin(), operation.outs.end());
  Operation& copy = operations_.emplace_back(operation);
  copy.label = storage.label;
  copy.ins = std::span(storage.blocks).first(operation.ins.size());
  copy.outs = std::span(storage.blocks).last(operation.outs.size());

  size_t count = operation.call.count;
  for (const Block& block : storage.blocks) count += block.count;
  bytes_ += count * types[operation.call.dtype].size;
}

void Work::add(const Transfer& transfer) {
  const Storage& storage = store(transfer.label);
  transfers_.emplace_back(transfer).label = storage.label;
  bytes_ += transfer.block.count * types[transfer.dtype].size;
}

void Work::start() {
  // Relaxed: the lanes learn of the work under their mutexes.
  if (on_device_) {
    parts_[size_t(Traffic::gpu)] = operations_.size() + transfers_.size();
  } else {
    parts_[size_t(Traffic::collective)].store(operations_.empty() ? 0 : 1,
                                              std::memory_order_relaxed);
    parts_[size_t(Traffic::point_to_point)].store(transfers_.size(), std::memory_order_relaxed);
  }
  if (!is_done()) references_.store(2, std::memory_order_relaxed);
}

void Work::record(Mask active, const std::optional<Failure>& failure) {
  const std::lock_guard lock(mutex_);
  active_ = std::move(active);
  if (failure) note_failure(*failure);
}

// The communicator itself knows whether its own failure has been seen.
void Work::note_failure(const Failure& failure) {
  if (failure_) return;
  failure_ = failure;
  failed_alone_ = pool_.failure_ == nullptr || !pool_.failure_->is_set();
  if (!failed_alone_) return;
  const std::lock_guard lock(pool_.mutex_);
  unseen_entry_ = pool_.unseen_.insert(pool_.unseen_.end(), this);
}

void Work::mark_seen() {
  const std::lock_guard lock(pool_.mutex_);
  if (unseen_entry_) pool_.unseen_.erase(*std::exchange(unseen_entry_, std::nullopt));
}

void Work::finish(size_t place, const Failure* failure) {
  {
    const std::lock_guard lock(mutex_);
    invariant(parts_[place] > 0, "each part of a work is finished once");
    if (failure != nullptr) note_failure(*failure);
    parts_[place].store(parts_[place] - 1, std::memory_order_release);
    if (!is_done()) return;
  }
  for (const Callback& callback : callbacks_) call(callback);
  release();
}

void Work::on_done(tutti_callback callback, void* context) {
  {
    const std::lock_guard lock(mutex_);
    if (!is_done()) return callbacks_.push_back({callback, context});
    ++references_;  // The callback may release the handle while it holds the failure's text.
  }
  call({callback, context});
  release();
}

void Work::call(const Callback& callback) {
  if (failure_) mark_seen();
  call_back(callback.function, callback.context, failure_ ? &*failure_ : nullptr);
}

WorkHandle Work::share() {
  ++references_;
  return WorkHandle(this);
}

void Work::release() {
  // Nobody else can change a count of 1.
  const bool is_last = references_ == 1 || references_.fetch_sub(1) == 1;
  if (!is_last) return;
  if (failure_) {
    if (const std::lock_guard lock(pool_.mutex_); unseen_entry_ && !pool_.dropped_) {
      pool_.dropped_ = failure_;
    }
    mark_seen();
  }
  operations_.clear();
  transfers_.clear();
  callbacks_.clear();
  failure_.reset();
  active_.reset();
  bytes_ = 0;
  on_device_ = false;
  pool_.give_back(this);
}

WorkHandle WorkPool::take(const std::shared_ptr<Communicator>& owner) {
  Work* work = latest_;
  if (work == nullptr || work == &closed_ || !latest_.compare_exchange_strong(work, nullptr)) {
    std::unique_ptr<Work> spare;
    if (const std::lock_guard lock(mutex_); !spare_.empty()) {
      spare = std::move(spare_.back());
      spare_.pop_back();
    }
    work = spare ? spare.release() : new Work(*this);
    work->communicator_ = owner;
  }
  work->references_.store(1, std::memory_order_relaxed);
  return WorkHandle(work);
}

void WorkPool::close() {
  if (Work* work = latest_.exchange(&closed_); work != &closed_) delete work;
}

std::optional<Failure> WorkPool::unseen_failure() {
  const std::lock_guard lock(mutex_);
  return dropped_ || unseen_.empty() ? dropped_ : unseen_.front()->failure();
}

void WorkPool::give_back(Work* work) {
  if (Work* none = nullptr; latest_.compare_exchange_strong(none, work)) return;
  const std::shared_ptr<Communicator> owner_of_the_pool = std::move(work->communicator_);
  std::unique_ptr<Work> owned(work);
  const std::lock_guard lock(mutex_);
  if (spare_.size() < max_spare) spare_.push_back(std::move(owned));
}

}  // namespace tutti
