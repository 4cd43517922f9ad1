#include "lib/host/plan_cache.hpp"

#include "lib/reduce/types.hpp"

namespace tutti {

static_assert(max_ranks <= 1 << 20, "the partials of an integer mean hold no larger sum");

size_t larger_buffer_bytes(const Call& call, size_t ranks) {
  const size_t blocks = call.uneven || shares_one_buffer(call.collective) ? 1 : ranks;
  return call.count * blocks * types[call.dtype].size;
}

[[gnu::noinline]] const PreparedCall& PlanCache::look_up(const Call& call,
                                                         const Algorithm* wanted) {
  // The barrier has a slot of its own, since with survive=1 one follows every call.
  PreparedCall& prepared =
      call == Call() ? barrier_ : *(latest_ = &calls_[call.hash() % calls_.size()]);
  if (suits(prepared, call, wanted)) return prepared;

  const int ranks = static_cast<int>(participants_.ranks.size());
  const Algorithm& algorithm = wanted != nullptr ? *wanted : planner_.choose(query_for(call));
  prepared.prepare(call, plan_for(algorithm, call), ranks, settings_.wide_partials(),
                   min_streaming_bytes());
  prepared.wanted = wanted;
  return prepared;
}

Query query_for(const Call& call, size_t ranks, const Settings& settings, bool wide_partials) {
  const auto ratio = [&](bool is_wide) {
    const auto dtype = static_cast<tutti_dtype>(call.dtype);
    return reduces(call.collective) ? partial_ratio(dtype, tutti_op(call.op), is_wide) : 1;
  };
  return {.collective = call.collective,
          .bytes = larger_buffer_bytes(call, ranks),
          .pairwise = call.pairwise(),
          .reproducible = settings.reproducible,
          .forced = settings.algorithm,
          .partial_ratio = ratio(wide_partials),
          .rounds_partials = ratio(wide_partials) != ratio(true)};
}

Plan plan_among(const Planner& planner, const Algorithm& algorithm, const Call& call,
                std::span<const int> ranks, int own_rank, int size) {
  const auto index_of = [&](int rank) {
    return static_cast<int>(std::ranges::lower_bound(ranks, rank) - ranks.begin());
  };
  return renumber(planner.plan(algorithm, index_of(own_rank), index_of(call.root)), call.collective,
                  ranks, size);
}

BoundPlan& PlanCache::plan_for(const Algorithm& algorithm, const Call& call) {
  // A large job has too many roots to keep a plan for each.
  constexpr size_t max_plans = 512;
  const std::pair key(&algorithm, call.root);
  if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
  if (plans_.size() == max_plans) {
    calls_.fill({});
    barrier_ = {};
    plans_.clear();
  }
  Plan plan = plan_among(planner_, algorithm, call, participants_.ranks, participants_.own_rank,
                         participants_.size);
  return plans_.try_emplace(key, std::move(plan)).first->second;
}

}  // namespace tutti
