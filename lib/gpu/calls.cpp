#include "lib/gpu/calls.hpp"

#include "lib/engine/commit_loop.hpp"
#include "lib/engine/lane.hpp"
#include "lib/engine/signature.hpp"

namespace tutti::device {
namespace {

constexpr std::string_view set_up_label = "set-up for CUDA memory";

std::unique_ptr<Executor> executor_for(ControlPlane& control, Links& links,
                                       const ExecutorFactory& make) {
  if (control.membership) return std::make_unique<CommitLoop>(control, Traffic::gpu, links, make);
  return make(links, View::first(control.size).ranks());
}

}  // namespace

Calls::Calls(ControlPlane& control, Links& links, RankMemory& memory, Mapper& mapper, Finish finish)
    : control_(control),
      survives_(control.membership != nullptr),
      finish_(std::move(finish)),
      control_block_(*memory.control, memory.order_room),
      executor_(executor_for(control, links,
                             [this, parts = RankParts{control, memory, control_block_, mapper}](
                                 PeerLinks& its, const std::vector<int>& ranks) {
                               return std::make_unique<GpuExecutor>(
                                   parts, its, ranks, std::bind_front(&Calls::publish, this));
                             })),
      monitor_(control, Traffic::gpu, links, *executor_),
      set_up_barrier_{.call = {.detail = mix(0, set_up_label)}, .label = set_up_label} {}

std::shared_ptr<Programs> Calls::programs() const {
  const std::lock_guard lock(mutex_);
  return programs_;
}

void Calls::publish(std::shared_ptr<Programs> programs) {
  const Topology& topology = programs->topology;
  needs_proxy_ = survives_ || topology.has_proxied_links || topology.takes_turns;
  const std::lock_guard lock(mutex_);
  programs_ = std::move(programs);
}

void Calls::add(Entry entry) {
  const std::lock_guard lock(mutex_);
  const Operation& operation = entry.operation;
  if (auto& [detail, label] = labels_[operation.call.detail % labels_.size()];
      !operation.label.empty() && detail != operation.call.detail) {
    detail = operation.call.detail;
    label = operation.label;
  }
  if (entry.ticket != 0) {
    if (plain_.empty())
      control_.update_gpu_calls([](GpuCalls& calls) { calls.has_unfinished = true; });
    plain_.push_back(std::move(entry));
  } else if (entry.request != 0) {
    captured_.emplace(entry.request, std::move(entry));
  }
}

std::string Calls::label_of(const Call& call) {
  const std::lock_guard lock(mutex_);
  const auto& [detail, label] = labels_[call.detail % labels_.size()];
  return detail == call.detail ? label : "";
}

Mask Calls::active() const {
  const std::lock_guard lock(mutex_);
  return active_at_ == control_.history.progress() ? active_ : nullptr;
}

void Calls::forget_destroyed_graphs() {
  const std::lock_guard lock(mutex_);
  std::erase_if(captured_,
                [](const auto& entry) { return entry.second.graph->is_destroyed.load(); });
}

bool Calls::advance() {
  if (set_up_timeout_ == 0) return false;
  // This is read first: the history and the peers must have a call's end before its handle does.
  const uint64_t succeeded = control_block_.last_succeeded();
  bool moved = update_history();
  if (current_ == nullptr) moved |= begin_next();
  if (is_running()) moved |= execute();
  control_block_.resume(false);
  return retire(succeeded, 0, nullptr) || moved;
}

// Under survive=1 the host sees every call, and keeps the history itself.
bool Calls::update_history() {
  return !survives_ &&
         control_block_.update(control_.gpu_history, std::bind_front(&Calls::label_of, this));
}

// One block of a kernel logs the call, and another may meet a peer's wrong message before that. The
// error could then not say how the calls differ.
void Calls::await_logged_call() {
  if (survives_ || !is_set_up_) return;
  for (Deadline deadline(5); update_history() || !control_.gpu_history.snapshot().in_call;) {
    if (deadline.expired()) return;
    poll_for({}, deadline.pause_seconds());
  }
}

// Under survive=1, set-up runs within a call, so that it survives too. All ranks make that call at
// their start, and after each admission, from which a replacement counts its calls.
bool Calls::begin_next() {
  if (const uint32_t request = served_ == nullptr ? control_block_.take_request() : 0) {
    const std::lock_guard lock(mutex_);
    const auto found = captured_.find(request);
    served_ = found != captured_.end() ? &found->second
                                       : &*std::ranges::find(plain_, request, &Entry::request);
  }
  if (survives_ && (served_ != nullptr || !admission_)) {
    const Membership::SharedView admission = control_.membership->admission();
    const uint32_t epoch = admission ? admission->epoch : 0;
    if (std::exchange(admission_, epoch) != epoch) {
      if (admission) control_.gpu_history.restart(admission->start.gpu_committed, epoch);
      set_up_barrier_.timeout =
          served_ != nullptr ? served_->operation.timeout : set_up_timeout_.load();
      begin(set_up_barrier_);
      return true;
    }
  }
  if (served_ != nullptr) begin(served_->operation);
  return served_ != nullptr;
}

void Calls::begin(const Operation& operation) {
  current_ = &operation;
  const auto sign = [&] {
    return control_.gpu_history.begin(operation.call, operation.label) & hash_bits;
  };
  executor_->start(operation, survives_ ? sign() : 0);
}

bool Calls::execute() {
  try {
    const bool is_done = executor_->advance(nullptr);
    const bool has_moved = executor_->moved();

    if (has_moved) monitor_.on_call_end();
    if (!is_set_up_ && is_done) {
      is_set_up_ = true;
      finish_(nullptr, nullptr);
    }
    if (!is_done || current_ == nullptr) return has_moved;
  } catch (const BadMessage& bad) {
    bad.kind == BadMessage::Kind::withdrawn ? void(update_history()) : await_logged_call();
    monitor_.on_bad_message(bad);
    return false;
  }
  monitor_.on_call_end();
  if (survives_) control_.gpu_history.end();
  if (std::exchange(current_, nullptr) != &set_up_barrier_) end_served();
  return true;
}

// The entry may go as soon as the kernel has its last order.
void Calls::end_served() {
  using enum cuda::Order::Kind;
  const Entry& entry = *std::exchange(served_, nullptr);
  const Mask mask = executor_->active();
  const std::optional<Failure>& failure = executor_->failure();
  if (failure) log(control_.settings.verbosity, TUTTI_LOG_ERROR, failure->what());
  if (mask && !entry.graph) entry.work->record(mask, failure);
  {
    const std::lock_guard lock(mutex_);
    active_ = mask;
    active_at_ = control_.history.progress();
  }
  const bool lacks_any = mask && std::ranges::count(*mask, 0) > 0;
  control_block_.give({.kind = failure ? fail : succeed},
                      lacks_any ? std::as_bytes(std::span(*mask)) : std::span<const std::byte>());
}

bool Calls::retire(uint64_t succeeded, uint64_t failed, const Failure* cause) {
  for (bool any = false;; any = true) {
    std::unique_lock lock(mutex_);
    if (plain_.empty()) return any;
    const uint64_t ticket = plain_.front().ticket;
    const bool has_succeeded = ticket <= succeeded;
    if (!has_succeeded && ticket > failed) return any;

    const WorkHandle work = std::move(plain_.front().work);
    plain_.pop_front();
    if (plain_.empty())
      control_.update_gpu_calls([](GpuCalls& calls) { calls.has_unfinished = false; });
    lock.unlock();

    std::optional<Failure> failure;
    if (!has_succeeded)
      failure = std::exchange(has_failed_call_, true) ? failed_earlier(*cause) : *cause;
    finish_(work.get(), failure ? &*failure : nullptr);
  }
}

void Calls::check_stall(bool is_draining) {
  if (!is_running() || (current_ == nullptr && is_set_up_ && !is_in_call())) return;
  const double timeout = current_ != nullptr ? current_->timeout
                         : is_set_up_        ? control_block_.timeout()
                                             : set_up_timeout_.load();
  std::unique_lock lock(mutex_);
  const bool is_awaited = !plain_.empty() && plain_.front().work->is_awaited();
  lock.unlock();
  monitor_.check(timeout, is_draining || is_awaited || !is_set_up_);
}

bool Calls::discard(const Failure& cause) {
  control_block_.stop();
  current_ = nullptr;
  served_ = nullptr;
  needs_proxy_ = false;
  const bool ends_set_up = set_up_timeout_ > 0 && !std::exchange(is_set_up_, true);
  if (ends_set_up) finish_(nullptr, nullptr);
  // A call whose launch was abandoned ends in its turn.
  const uint64_t failed = control_block_.last_failed();
  const uint64_t succeeded = control_block_.last_succeeded();
  const bool has_reached_abandoned = std::max(failed, succeeded) + 1 >= abandoned_from_;
  return retire(succeeded, has_reached_abandoned ? UINT64_MAX : failed, &cause) || ends_set_up;
}

}  // namespace tutti::device
