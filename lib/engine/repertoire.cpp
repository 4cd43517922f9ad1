#include "lib/engine/repertoire.hpp"

#include "lib/reduce/types.hpp"

namespace tutti {
namespace {

// There is one for each algorithm and root, which in a large job is too many to keep.
constexpr size_t max_routines = 512;

}  // namespace

Repertoire::Repertoire(Cluster cluster, int rank, const Settings& settings)
    : size_(static_cast<int>(cluster.sites.size())),
      rank_(rank),
      settings_(settings),
      planner_(std::move(cluster)) {}

void Repertoire::look_up(const Call& call) {
  latest_ = &recipes_[call.hash() % recipes_.size()];
  if (suits(*latest_, call)) return;
  const size_t blocks = call.uneven || shares_one_buffer(call.collective) ? 1 : size_;
  const Demand demand{call.collective, call.count * blocks * types[call.dtype].size,
                      call.pairwise(), settings_.reproducible, settings_.algorithm};
  latest_->prepare(call, routine_for(planner_.choose(demand), call.root), settings_.reproducible);
}

Routine& Repertoire::routine_for(const Algorithm& algorithm, int root) {
  const std::pair key(&algorithm, root);
  if (const auto found = routines_.find(key); found != routines_.end()) return found->second;
  if (routines_.size() == max_routines) {
    recipes_.fill({});
    routines_.clear();
  }
  return routines_.try_emplace(key, planner_.plan(algorithm, rank_, root)).first->second;
}

}  // namespace tutti
