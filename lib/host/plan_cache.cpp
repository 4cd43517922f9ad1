#include "lib/host/plan_cache.hpp"

#include <numeric>

#include "lib/reduce/types.hpp"

namespace tutti {
namespace {

// There is one for each algorithm and root, which in a large job is too many to keep.
constexpr size_t max_routines = 512;

static_assert(max_ranks <= 1 << 20, "the partials of an integer mean hold no larger sum");

}  // namespace

Repertoire::Repertoire(Cluster cluster, int rank, const Settings& settings)
    : size_(static_cast<int>(cluster.sites.size())),
      rank_(rank),
      settings_(settings),
      ranks_(size_),
      planner_(std::move(cluster)) {
  std::iota(ranks_.begin(), ranks_.end(), 0);
}

void Repertoire::regroup(Cluster cluster, std::vector<int> ranks) {
  forget();
  ranks_ = std::move(ranks);
  planner_ = Planner(std::move(cluster));
}

void Repertoire::forget() {
  recipes_.fill({});
  barrier_ = {};
  routines_.clear();
}

void Repertoire::look_up(const Call& call) {
  latest_ = &recipes_[call.hash() % recipes_.size()];
  if (!suits(*latest_, call)) prepare(*latest_, call);
}

void Repertoire::prepare(Recipe& recipe, const Call& call) {
  const size_t blocks = call.uneven || shares_one_buffer(call.collective) ? 1 : ranks_.size();
  const bool wide = settings_.wide_partials();
  const int ratio = reduces(call.collective)
                        ? partial_ratio(tutti_dtype(call.dtype), tutti_op(call.op), wide)
                        : 1;
  const Demand demand{call.collective,     call.count * blocks * types[call.dtype].size,
                      call.pairwise(),     settings_.reproducible,
                      settings_.algorithm, ratio};
  recipe.prepare(call, routine_for(planner_.choose(demand), call), static_cast<int>(ranks_.size()),
                 wide);
}

Routine& Repertoire::routine_for(const Algorithm& algorithm, const Call& call) {
  const std::pair key(&algorithm, call.root);
  if (const auto found = routines_.find(key); found != routines_.end()) return found->second;
  if (routines_.size() == max_routines) forget();
  const auto place_of = [&](int rank) {
    return static_cast<int>(std::ranges::lower_bound(ranks_, rank) - ranks_.begin());
  };
  Plan plan = planner_.plan(algorithm, place_of(rank_), place_of(call.root));
  return routines_.try_emplace(key, renumber(std::move(plan), call.collective, ranks_, size_))
      .first->second;
}

}  // namespace tutti
