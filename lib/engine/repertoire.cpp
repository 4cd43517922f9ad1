#include "lib/engine/repertoire.hpp"

#include <set>

#include "lib/reduce/types.hpp"

namespace tutti {
namespace {

// There is one for each algorithm and root, which in a large job is too many to keep.
constexpr size_t max_routines = 512;
constexpr size_t cache_line = 64;

size_t divide_up(size_t value, size_t by) { return value / by + (value % by != 0 ? 1 : 0); }

bool shares_one_buffer(Collective collective) { return collective <= Collective::broadcast; }

}  // namespace

Tiling tiling_of(const Recipe& recipe, size_t count) {
  const size_t most = recipe.max_slice;
  // The two ends of a block do not know each other's longest.
  if (recipe.call.pairwise()) return {most, std::max<size_t>(1, divide_up(count, most)), most};

  const bool shared = shares_one_buffer(recipe.call.collective);
  const size_t blocks = shared ? recipe.routine->plan.shape.blocks : 1;
  const size_t share = divide_up(count, blocks);
  const size_t tiles = std::max<size_t>(1, divide_up(share, most));
  size_t slice = divide_up(share, tiles);
  if (slice >= 16 * cache_line) slice = std::min(most, divide_up(slice, cache_line) * cache_line);
  return {slice, tiles, blocks * slice, shared ? slice : 0};
}

Repertoire::Repertoire(Cluster cluster, int rank, const Settings& settings)
    : size_(static_cast<int>(cluster.sites.size())),
      rank_(rank),
      settings_(settings),
      planner_(std::move(cluster)) {}

void Repertoire::look_up(const Call& call) {
  latest_ = &recipes_[call.hash() % recipes_.size()];
  if (suits(*latest_, call)) return;

  const auto dtype = static_cast<tutti_dtype>(call.dtype);
  Recipe recipe{.call = call, .element_size = types[dtype].size};
  const size_t blocks = call.uneven || shares_one_buffer(call.collective) ? 1 : size_;
  const Demand demand{call.collective, call.count * blocks * recipe.element_size, call.pairwise(),
                      settings_.reproducible, settings_.algorithm};
  recipe.routine = &routine_for(planner_.choose(demand), call.root);
  recipe.reduction = reduces(call.collective)
                         ? find_reduction(dtype, tutti_op(call.op), settings_.reproducible)
                         : Reduction{nullptr, recipe.element_size};
  recipe.max_slice =
      std::max<size_t>(1, slice_bytes(recipe.routine->plan.shape) / recipe.reduction.partial_size);
  recipe.tiling = tiling_of(recipe, call.count);
  *latest_ = recipe;
}

Routine& Repertoire::routine_for(const Algorithm& algorithm, int root) {
  const std::pair key(&algorithm, root);
  if (const auto found = routines_.find(key); found != routines_.end()) return found->second;
  if (routines_.size() == max_routines) {
    recipes_.fill({});
    routines_.clear();
  }

  Plan plan = planner_.plan(algorithm, rank_, root);
  std::set<int> peers;
  std::set<int> receivers;
  for (const Step& step : plan.steps) {
    for (const Operand& source : plan.sources(step)) {
      if (source.place == Place::peer) peers.insert(source.peer);
    }
    for (const Operand& destination : plan.destinations(step)) {
      if (destination.place == Place::peer) receivers.insert(destination.peer);
    }
  }
  peers.insert(receivers.begin(), receivers.end());
  return routines_[key] = {
             std::move(plan), {peers.begin(), peers.end()}, {receivers.begin(), receivers.end()}};
}

}  // namespace tutti
