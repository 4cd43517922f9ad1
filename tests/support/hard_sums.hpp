// Reductions of narrow floats that float32 does exactly in any order, and that the type itself gets
// wrong if it holds a partial result.
#pragma once

#include <array>
#include <cmath>

#include "tests/support/trial.hpp"

namespace tutti::testing {

struct NarrowFloat {
  tutti_dtype dtype;
  double absorbing;  // Adding 1 to it changes nothing.
  double large;      // Twice this is beyond the type's range, or else absorbs the other terms.
};

inline constexpr std::array<NarrowFloat, 4> narrow_types{{{TUTTI_FLOAT16, 2048, 40960},
                                                          {TUTTI_BFLOAT16, 256, 0x1p20},
                                                          {TUTTI_FLOAT8_E4M3, 16, 320},
                                                          {TUTTI_FLOAT8_E5M2, 8, 40960}}};

// For up to 8 ranks. Each kind of element starts once at every rank.
inline Call hard_sum(const NarrowFloat& type, tutti_op op, int size, size_t count) {
  const auto values = [=](int rank) {
    std::vector<double> all;
    for (int first = 0; first < size; ++first) {
      const int place = (rank + first) % size;
      // The first half of the ranks cancel the second. An odd one is left over.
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
