#include "lib/control/context.hpp"

namespace tutti {
namespace {

// This runs in the caller's init or split, which a moment's shortage of descriptors must not fail.
std::shared_ptr<const Doorbell> make_doorbell() {
  for (Deadline deadline(1);; poll_for({}, deadline.pause_seconds())) {
    try {
      return std::make_shared<const Doorbell>();
    } catch (const SystemFailure& failure) {
      if (!failure.is_shortage() || deadline.expired()) throw;
    }
  }
}

}  // namespace

Context::Context(Service& its_service, Roster roster, Settings its_settings)
    : service(its_service),
      rank(roster.rank),
      size(roster.size()),
      settings(std::move(its_settings)),
      doorbells_{make_doorbell(), make_doorbell()} {
  replace_roster(std::move(roster));
  first_roster_ = roster_;
}

// Most communicators never use a GPU, and should not hold a descriptor for it.
const std::shared_ptr<const Doorbell>& Context::doorbell(Traffic traffic) const {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<const Doorbell>& doorbell = doorbells_[size_t(traffic)];
  if (!doorbell) doorbell = make_doorbell();
  return doorbell;
}

GpuCalls Context::gpu_calls() const {
  const std::lock_guard lock(mutex_);
  return gpu_calls_;
}

void Context::update_gpu_calls(const std::function<void(GpuCalls&)>& update) {
  const std::lock_guard lock(mutex_);
  update(gpu_calls_);
}

Cluster Context::cluster_of(std::span<const int> ranks) const {
  Cluster cluster = roster().only(ranks).cluster();
  cluster.costs = settings.costs.value_or(cluster.costs);
  return cluster;
}

void Context::wake_lanes() const {
  const std::lock_guard lock(mutex_);
  for (const auto& doorbell : doorbells_) {
    if (doorbell) doorbell->ring();
  }
}

}  // namespace tutti
