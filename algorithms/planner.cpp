// Picks the cheapest algorithm of the catalogue that suits a query, and runs its builder.
#include "algorithms/planner.hpp"

#include <algorithm>
#include <limits>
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
  shape.depth = layout.cluster.depth;
  return shape;
}

bool adds(const Query& query) {
  return reduces(query.collective) && query.collective != Collective::barrier;
}

bool suits(const Algorithm& algorithm, const Query& query, const Layout& layout) {
  if (query.pairwise && algorithm.trait != Algorithm::pairwise) return false;
  if (query.reproducible && adds(query) && algorithm.trait != Algorithm::ordered) return false;
  return algorithm.shape(layout).message_blocks * largest_element_bytes <= query.max_message_bytes;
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
    // With one host, or one rank on each, a hierarchical plan only repeats a flat one.
    const bool is_repeat =
        algorithm.family == "hierarchical" && (layout.hosts() == 1 || layout.largest_host == 1);
    if ((any ? !is_repeat : forced(algorithm)) && suits(algorithm, query, layout)) visit(algorithm);
  }
}

enum class Path : uint8_t { assumed, measured };

// Trees and rings add a few terms at a time.
bool has_too_many_terms(const Algorithm& algorithm, const Query& query, const Layout& layout) {
  const int widest = std::max(layout.hosts(), layout.largest_host);
  if (layout.size <= query.max_terms || !reduces(query.collective)) return false;
  return algorithm.family == "direct" ||
         (algorithm.family == "hierarchical" && widest > query.max_terms);
}

double seconds_of(const Algorithm& algorithm, const Query& query, const Layout& layout, Path path) {
  if (has_too_many_terms(algorithm, query, layout)) return std::numeric_limits<double>::infinity();
  Shape shape = shape_of(algorithm, layout);
  if (path == Path::assumed) shape.depth = 1;
  const size_t bytes = query.pairwise ? layout.size * typical_block_bytes : query.bytes;
  const algorithms::Model model(layout, shape, bytes, query.partial_ratio,
                                path == Path::measured ? layout.cluster.delay : 0);
  return model.seconds(algorithm.price(model));
}

// Keeps the first of the fastest. Prices that differ only by rounding are a tie.
struct Fastest {
  void offer(const Algorithm& one, double seconds) {
    if (algorithm != nullptr && seconds >= least * (1 - 1e-9)) return;
    algorithm = &one;
    least = seconds;
  }

  const Algorithm* algorithm = nullptr;
  double least = 0;
};

bool give_same_bits(const Algorithm& one, const Algorithm& other, const Query& query,
                    const Layout& layout) {
  if (&one == &other || !adds(query)) return true;
  if (query.rounds_partials || one.trait == Algorithm::plain || other.trait == Algorithm::plain) {
    return false;
  }
  return one.trait == other.trait || layout.hosts_are_subtrees;
}

// The measured delay differs between runs, and the bits of a sum must not. So the assumed costs fix
// the order of additions, and the delay chooses among the algorithms that have this order. Between
// hosts, an algorithm whose order no other has must win clearly, since it leaves no such choice.
template <class Visit>
void visit_choices(const Query& query, const Layout& layout, const Visit& visit) {
  constexpr double clear_margin = 1.25;
  if (!adds(query) || layout.hosts() == 1) return visit_candidates(query, layout, visit);
  Fastest assumed;
  visit_candidates(query, layout, [&](const Algorithm& algorithm) {
    const double margin = algorithm.trait == Algorithm::plain ? clear_margin : 1;
    assumed.offer(algorithm, margin * seconds_of(algorithm, query, layout, Path::assumed));
  });
  visit_candidates(query, layout, [&](const Algorithm& algorithm) {
    if (give_same_bits(algorithm, *assumed.algorithm, query, layout)) visit(algorithm);
  });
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
  Fastest fastest;
  visit_choices(query, layout_, [&](const Algorithm& algorithm) {
    fastest.offer(algorithm, predicted_seconds(algorithm, query));
  });
  return *fastest.algorithm;
}

// The model is seldom wrong by more than `doubt`. A direct algorithm links every pair of ranks,
// which a large job should not pay for on a guess.
Rivals Planner::rivals(const Query& query) const {
  constexpr double doubt = 2.5;
  constexpr int max_ranks_for_direct = 32;
  const Algorithm& chosen = choose(query);
  const double limit = doubt * predicted_seconds(chosen, query);
  const bool may_link_all = layout_.size <= max_ranks_for_direct || chosen.family == "direct";
  Rivals rivals{&chosen};
  for (const Algorithm*& place : std::span(rivals).subspan(1)) {
    Fastest fastest;
    visit_candidates(query, layout_, [&](const Algorithm& algorithm) {
      if (std::ranges::count(rivals, &algorithm) > 0) return;
      if (algorithm.family == "direct" && !may_link_all) return;
      if (!give_same_bits(algorithm, chosen, query, layout_)) return;
      fastest.offer(algorithm, predicted_seconds(algorithm, query));
    });
    if (fastest.algorithm == nullptr || fastest.least > limit) break;
    place = fastest.algorithm;
  }
  return rivals;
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
  return seconds_of(algorithm, query, layout_, Path::measured);
}

}  // namespace tutti
