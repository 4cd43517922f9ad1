// The table of all the algorithms.
#pragma once

#include <span>
#include <string_view>

#include "algorithms/builder.hpp"
#include "algorithms/model.hpp"

namespace tutti {

struct Algorithm {
  enum Trait : uint8_t {
    plain = 0,
    ordered = 1,   // Its sums have the order S(0, size) over the ranks.
    pairwise = 2,  // Each block travels alone, and straight between its two ends.
    by_host = 3,   // Its sums have the order S within each host, and then S over the hosts.
  };

  Collective collective;
  // The `algorithm` setting takes a name or a family.
  std::string_view name;
  std::string_view family;
  Trait trait;
  Shape (*shape)(const algorithms::Layout&);
  algorithms::Price (*price)(const algorithms::Model&);
  void (*build)(algorithms::Builder&, const algorithms::Layout&);
  // Gives Shape::has_partials. It is null if the algorithm never has any.
  bool (*has_partials)(const algorithms::Layout&) = nullptr;
};

namespace algorithms {

// Of two algorithms with the same price, the earlier is preferred. The first suits every query.
std::span<const Algorithm> catalogue(Collective collective);

}  // namespace algorithms
}  // namespace tutti
