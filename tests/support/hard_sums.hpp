// Reductions of narrow floats that are exact in any order if partial results are kept in float32,
// and wrong if they are kept in the narrow type.
#pragma once

#include <array>
#include <cmath>

#include "tests/support/trial.hpp"

namespace tutti::testing {

struct NarrowFloat {
  tutti_dtype dtype;
  double absorbing;  // Adding 1 to this value does not change it.
  double large;      // Twice this value overflows the type, or absorbs the other terms.
};

inline constexpr std::array<NarrowFloat, 4> narrow_types{{{TUTTI_FLOAT16, 2048, 40960},
                                                          {TUTTI_BFLOAT16, 256, 0x1p20},
                                                          {TUTTI_FLOAT8_E4M3, 16, 320},
                                                          {TUTTI_FLOAT8_E5M2, 8, 40960}}};

// Works for up to 8 ranks. The inputs are rotated, so that each rank has each of them in some
// element.
inline Call hard_sum(const NarrowFloat& type, tutti_op op, int size, size_t count) {
  const auto values = [=](int rank) {
    std::vector<double> all;
    for (int first = 0; first < size; ++first) {
      const int place = (rank + first) % size;
      // The first half of the ranks cancels the second half. With an odd size, one rank is left
      // over.
      const int sign = place < size / 2 ? 1 : place < size / 2 * 2 ? -1 : 0;
      if (op == TUTTI_PROD) {
        all.insert(all.end(), {1.25, std::ldexp(1, 8 * sign)});
      } else {
        all.insert(all.end(), {place == 0 ? type.absorbing : 1, sign == 0 ? 1 : sign * type.large});
      }
    }
    return all;
  };
  return {.count = count, .dtype = type.dtype, .op = op, .root = size - 1, .values = values};
}

}  // namespace tutti::testing
