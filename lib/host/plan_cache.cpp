#include "lib/host/plan_cache.hpp"

#include <numeric>

#include "lib/reduce/types.hpp"

namespace tutti {
namespace {

// There is one for each algorithm and root, which in a large job is too many to keep.
constexpr size_t max_bound_plans = 512;

static_assert(max_ranks <= 1 << 20, "the partials of an integer mean hold no larger sum");

}  // namespace

PlanCache::PlanCache(Cluster cluster, int rank, const Settings& settings)
    : size_(static_cast<int>(cluster.sites.size())),
      rank_(rank),
      settings_(settings),
      ranks_(size_),
      planner_(std::move(cluster)) {
  std::iota(ranks_.begin(), ranks_.end(), 0);
}

void PlanCache::regroup(Cluster cluster, std::vector<int> ranks) {
  forget();
  ranks_ = std::move(ranks);
  planner_ = Planner(std::move(cluster));
}

void PlanCache::forget() {
  prepared_calls_.fill({});
  barrier_ = {};
  bound_plans_.clear();
}

void PlanCache::look_up(const Call& call) {
  latest_ = &prepared_calls_[call.hash() % prepared_calls_.size()];
  if (!suits(*latest_, call)) prepare(*latest_, call);
}

void PlanCache::prepare(PreparedCall& prepared, const Call& call) {
  const size_t blocks = call.uneven || shares_one_buffer(call.collective) ? 1 : ranks_.size();
  const bool wide = settings_.wide_partials();
  const int ratio = reduces(call.collective)
                        ? partial_ratio(tutti_dtype(call.dtype), tutti_op(call.op), wide)
                        : 1;
  const Query query{call.collective,     call.count * blocks * types[call.dtype].size,
                    call.pairwise(),     settings_.reproducible,
                    settings_.algorithm, ratio};
  prepared.prepare(call, bound_plan_for(planner_.choose(query), call),
                   static_cast<int>(ranks_.size()), wide);
}

BoundPlan& PlanCache::bound_plan_for(const Algorithm& algorithm, const Call& call) {
  const std::pair key(&algorithm, call.root);
  if (const auto found = bound_plans_.find(key); found != bound_plans_.end()) return found->second;
  if (bound_plans_.size() == max_bound_plans) forget();
  const auto place_of = [&](int rank) {
    return static_cast<int>(std::ranges::lower_bound(ranks_, rank) - ranks_.begin());
  };
  Plan plan = planner_.plan(algorithm, place_of(rank_), place_of(call.root));
  return bound_plans_.try_emplace(key, renumber(std::move(plan), call.collective, ranks_, size_))
      .first->second;
}

}  // namespace tutti
