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
}

Cluster Context::cluster_of(std::span<const int> ranks) const {
  Cluster cluster = roster().only(ranks).cluster();
  cluster.costs = settings.costs.value_or(cluster.costs);
  return cluster;
}

void Context::wake_lanes() const {
  for (const auto& doorbell : doorbells_) doorbell->ring();
}

}  // namespace tutti
