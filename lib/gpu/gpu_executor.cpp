#include "lib/gpu/gpu_executor.hpp"

namespace tutti::device {

GpuExecutor::GpuExecutor(RankParts parts, PeerLinks& links, const std::vector<int>& ranks,
                         Publish publish)
    : parts_(parts),
      links_(links),
      publish_(std::move(publish)),
      host_(links, {parts.context.cluster_of(ranks), ranks, parts.context.rank, parts.context.size},
            parts.context.settings, 0),
      set_up_(std::in_place, parts, links, host_, ranks) {}

void GpuExecutor::start(const Operation& operation, uint64_t signature) {
  operation_ = &operation;
  signature_ = signature;
  phase_ = Phase::started;
}

bool GpuExecutor::finish_set_up() {
  const bool is_done = set_up_->advance();
  moved_ = set_up_->moved();
  if (!is_done) return false;
  programs_ = std::make_shared<Programs>(Topology(set_up_->findings()), parts_.context.settings);
  set_up_.reset();
  watch_.emplace(parts_.control, links_, programs_->topology);
  publish_(programs_);
  return true;
}

// With survive=1 every launch is served, so all ranks' barriers can be the hosts' own.
void GpuExecutor::begin() {
  moved_ = true;
  if (parts_.context.settings.survive && operation_->call.collective == Collective::barrier) {
    host_.start(*operation_, signature_, {});
    phase_ = Phase::in_barrier;
    return;
  }
  const PreparedProgram prepared = programs_->prepare(*operation_);
  parts_.control.give({.signature = signature_, .schedule = prepared.schedule}, prepared.program);
  phase_ = Phase::ordered;
}

bool GpuExecutor::advance(Backoff* /*backoff*/) {
  moved_ = false;
  if (set_up_ && !finish_set_up()) return false;
  if (phase_ == Phase::started) begin();
  // This is read first, so that the peers hear of all that the order has done.
  bool is_done = parts_.control.is_order_done();
  moved_ |= watch_->advance();
  if (phase_ == Phase::idle) return true;
  if (phase_ == Phase::in_barrier) {
    is_done = host_.advance(nullptr);
    moved_ |= host_.moved();
  }
  if (is_done) phase_ = Phase::idle;
  return is_done;
}

LinkId GpuExecutor::awaited_link() const {
  if (uses_host()) return host_.awaited_link();
  return set_up_ ? set_up_->awaited_link() : watch_->awaited_link();
}

std::optional<LinkId> GpuExecutor::find_lost_link() {
  if (uses_host()) return host_.find_lost_link();
  return set_up_ ? std::nullopt : watch_->find_lost_link();
}

}  // namespace tutti::device
