// A collective call, as far as all ranks must agree on it. Plans and tiles depend on nothing else.
#pragma once

#include <tutti/tutti.h>

#include <array>
#include <tuple>

#include "algorithms/plan.hpp"
#include "lib/os/hash.hpp"

namespace tutti {

inline constexpr std::array<std::string_view, 9> collective_names{
    "barrier",   "allreduce", "reduce", "broadcast", "reduce_scatter",
    "allgather", "alltoall",  "gather", "scatter"};

constexpr bool is_rooted(Collective collective) {
  return collective == Collective::reduce || collective == Collective::broadcast ||
         collective == Collective::gather || collective == Collective::scatter;
}

struct Call {
  Collective collective = Collective::barrier;
  bool uneven = false;  // One of the forms whose names end in v.
  uint8_t dtype = TUTTI_UINT8;
  uint8_t op = TUTTI_SUM;
  int32_t root = 0;
  uint64_t count = 0;   // In an uneven form, the sum of the counts that every rank knows.
  uint64_t detail = 0;  // A hash of the label, and of those counts.

  // Whether only the two ends of a block know its count.
  [[nodiscard]] bool pairwise() const {
    return uneven && collective != Collective::allgather &&
           collective != Collective::reduce_scatter;
  }
  [[nodiscard]] uint64_t hash() const {
    const uint64_t kind = uint64_t(collective) | uint64_t(uneven) << 8 | dtype << 16 |
                          uint64_t(op) << 24 | uint64_t(root) << 32;
    return mix(mix(detail, kind), count);
  }
  bool operator==(const Call&) const = default;
  auto fields() { return std::tie(collective, uneven, dtype, op, root, count, detail); }
};

}  // namespace tutti
