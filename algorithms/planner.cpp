// Picks the cheapest algorithm of the catalogue that suits a query, and runs its builder.
#include "algorithms/planner.hpp"

#include <tutti/transport.hpp>

#include <algorithm>
#include <utility>

#include "algorithms/catalogue.hpp"

namespace tutti {
namespace {

using algorithms::catalogue;
using algorithms::Layout;

// A message must have room for one element of each of its blocks.
constexpr size_t largest_element_bytes = 16;
// The size that the cost model assumes for a block whose true size only its two ends know.
constexpr size_t typical_block_bytes = size_t{64} << 10;

Shape shape_of(const Algorithm& algorithm, const Layout& layout) {
  Shape shape = algorithm.shape(layout);
  shape.in_shared_memory = layout.hosts() == 1 && layout.cluster.shared_memory;
  shape.has_partials = algorithm.has_partials != nullptr && algorithm.has_partials(layout);
  return shape;
}

bool suits(const Algorithm& algorithm, const Query& query, const Layout& layout) {
  if (query.pairwise && algorithm.trait != Algorithm::pairwise) return false;
  const bool adds = reduces(query.collective) && query.collective != Collective::barrier;
  if (query.reproducible && adds && algorithm.trait != Algorithm::ordered) return false;
  return algorithm.shape(layout).message_blocks * largest_element_bytes <= max_message_bytes;
}

template <class Visit>
void visit_candidates(const Query& query, const Layout& layout, const Visit& visit) {
  const auto forced = [&](const Algorithm& algorithm) {
    return algorithm.name == query.forced || algorithm.family == query.forced;
  };
  const std::span<const Algorithm> all = catalogue(query.collective);
  const bool any = std::ranges::none_of(all, [&](const Algorithm& algorithm) {
    return forced(algorithm) && suits(algorithm, query, layout);
  });
  for (const Algorithm& algorithm : all) {
    if ((any || forced(algorithm)) && suits(algorithm, query, layout)) visit(algorithm);
  }
}

}  // namespace

std::span<const std::string_view> algorithm_names() {
  static const std::vector<std::string_view> names = [] {
    std::vector<std::string_view> found{"auto"};
    for (const auto field : {&Algorithm::family, &Algorithm::name}) {
      for (int i = 0; i <= static_cast<int>(Collective::scatter); ++i) {
        for (const Algorithm& algorithm : catalogue(static_cast<Collective>(i))) {
          if (std::ranges::count(found, algorithm.*field) == 0) found.push_back(algorithm.*field);
        }
      }
    }
    return found;
  }();
  return names;
}

std::string_view name_of(const Algorithm& algorithm) { return algorithm.name; }

Planner::Planner(Cluster cluster) : layout_(std::move(cluster)) {}

const Algorithm& Planner::choose(const Query& query) const {
  const Algorithm* best = nullptr;
  double least = 0;
  visit_candidates(query, layout_, [&](const Algorithm& algorithm) {
    // Prices that differ only by rounding are a tie.
    const double seconds = predicted_seconds(algorithm, query);
    if (best != nullptr && seconds >= least * (1 - 1e-9)) return;
    best = &algorithm;
    least = seconds;
  });
  return *best;
}

Plan Planner::plan(const Algorithm& algorithm, int rank, int root) const {
  algorithms::Builder builder(algorithm.collective, shape_of(algorithm, layout_), layout_.size,
                              rank, root);
  algorithm.build(builder, layout_);
  return std::move(builder).finish();
}

std::vector<const Algorithm*> Planner::candidates(const Query& query) const {
  std::vector<const Algorithm*> found;
  visit_candidates(query, layout_,
                   [&](const Algorithm& algorithm) { found.push_back(&algorithm); });
  return found;
}

double Planner::predicted_seconds(const Algorithm& algorithm, const Query& query) const {
  const size_t bytes = query.pairwise ? layout_.size * typical_block_bytes : query.bytes;
  const algorithms::Model model(layout_, shape_of(algorithm, layout_), bytes, query.partial_ratio);
  return model.seconds(algorithm.price(model));
}

}  // namespace tutti
