// The entry point to the algorithms: picks one for a call, and builds a rank's plan with it.
#pragma once

#include <tutti/transport.hpp>

#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "algorithms/cluster.hpp"
#include "algorithms/layout.hpp"
#include "algorithms/plan.hpp"

namespace tutti {

struct Algorithm;

// What the choice of an algorithm depends on.
struct Query {
  Collective collective = Collective::barrier;
  size_t bytes = 0;  // The size of the larger of the call's two buffers.
  // Only a block's two ends know its size (gatherv, scatterv, alltoallv), so it must travel alone
  // and straight between them. `bytes` is then 0.
  bool pairwise = false;
  // Reduce in the order S(0, size). It overrides a `forced` algorithm that has another order.
  bool reproducible = false;
  std::string_view forced = "auto";
  // The size of a partial sum's elements, as a multiple of the size of the caller's.
  int partial_ratio = 1;
  // Partial sums are rounded to the caller's type, so even algorithms of one order differ in bits.
  bool rounds_partials = false;
  size_t max_message_bytes = tutti::max_message_bytes;
  // An algorithm that may add more terms in one step is chosen only if no other suits.
  int max_terms = INT32_MAX;
};

// The values of the `algorithm` setting, "auto" first.
std::span<const std::string_view> algorithm_names();
std::string_view name_of(const Algorithm& algorithm);
// A line on the plan's shape, then one for each step.
std::string describe(const Plan& plan);
// `plan` was built for `ranks`, numbered from 0. The result names peers, and the blocks that belong
// to ranks, by their numbers among all `size`.
Plan renumber(Plan plan, Collective collective, std::span<const int> ranks, int size);

// The chosen algorithm, and then others that may prove faster and give the same bits, best first.
// Null fills the rest.
using Rivals = std::array<const Algorithm*, 4>;

class Planner {
 public:
  explicit Planner(Cluster cluster);

  // Gives the same answer on every rank, and allocates nothing. Algorithms live for ever, so the
  // address of one may serve as a key.
  [[nodiscard]] const Algorithm& choose(const Query& query) const;
  [[nodiscard]] Rivals rivals(const Query& query) const;
  // `root` is 0 for a collective that has none.
  [[nodiscard]] Plan plan(const Algorithm& algorithm, int rank, int root) const;

  // The algorithms that suit a query; never empty. `choose` takes the first of the fastest, except
  // that the measured delay may not change the bits of a sum.
  [[nodiscard]] std::vector<const Algorithm*> candidates(const Query& query) const;
  [[nodiscard]] double predicted_seconds(const Algorithm& algorithm, const Query& query) const;

  [[nodiscard]] int largest_host() const { return layout_.largest_host; }

 private:
  algorithms::Layout layout_;
};

}  // namespace tutti
