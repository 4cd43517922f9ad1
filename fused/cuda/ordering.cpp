#include "fused/cuda/ordering.hpp"

#include <algorithm>

namespace tutti::fused::cuda {

Branch& CallOrder::begin(CUstream callers, std::shared_ptr<void> scratch) {
  const uint64_t id = tutti::cuda::capture_of(callers).id;
  current_ = id != 0 ? &captured_for(id, callers, std::move(scratch)) : nullptr;
  if (current_ == nullptr) {
    last_call_.block(callers);
    return plain_;
  }
  current_->nodes->begin_collective(callers, last_call_);
  return current_->branch;
}

void CallOrder::end(CUstream callers) {
  if (current_ == nullptr) return last_call_.record(callers);
  current_->nodes->end_collective(callers, last_call_);
}

CallOrder::Captured& CallOrder::captured_for(uint64_t id, CUstream callers,
                                             std::shared_ptr<void> scratch) {
  auto found = std::ranges::find(captured_, id, &Captured::id);
  if (found != captured_.end()) return *found;
  found = std::ranges::find_if(
      captured_, [](const Captured& one) { return !one.branch.stream().is_in_capture(); });
  if (found == captured_.end()) found = captured_.emplace(found, context_);
  found->nodes.emplace(context_, callers, std::move(scratch));
  found->id = id;
  return *found;
}

}  // namespace tutti::fused::cuda
