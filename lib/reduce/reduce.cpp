// Picks the kernels of the best instruction set that this CPU has.
#include "lib/reduce/reduce.hpp"

#include "lib/reduce/levels.hpp"
#include "lib/reduce/types.hpp"

#if defined(TUTTI_AVX_LEVELS)
#include <cpuid.h>
#endif

namespace tutti {
namespace {

#if defined(TUTTI_AVX_LEVELS)
// Clang 14's __builtin_cpu_supports does not know this feature.
bool has_f16c() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}
#endif

const VectorLevel& best_level() {
  static const VectorLevel best = vector_levels().front();
  return best;
}

}  // namespace

std::vector<VectorLevel> vector_levels() {
  std::vector<VectorLevel> levels;
#if defined(TUTTI_AVX_LEVELS)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && has_f16c()) {
    levels.push_back(avx2::level);
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      // The first CPUs with AVX-512, which lack VBMI2, slow their clock for milliseconds
      // after any 512-bit instruction. That costs more than these memory-bound loops gain.
      const bool gains = __builtin_cpu_supports("avx512vbmi2");
      levels.insert(gains ? levels.begin() : levels.end(), avx512::level);
    }
  }
#endif
  levels.push_back(baseline::level);
  return levels;
}

bool can_reduce(tutti_dtype dtype, tutti_op op) {
  if (types[dtype].floating) return op != TUTTI_BAND && op != TUTTI_BOR && op != TUTTI_BXOR;
  return dtype != TUTTI_BOOL || op != TUTTI_AVG;
}

Reduction find_reduction(tutti_dtype dtype, tutti_op op, bool wide_partials) {
  return best_level().find_reduction(dtype, op, wide_partials);
}

int partial_ratio(tutti_dtype dtype, tutti_op op, bool wide_partials) {
  return static_cast<int>(find_reduction(dtype, op, wide_partials).partial_size /
                          types[dtype].size);
}

void scale(std::byte* out, const std::byte* in, size_t count, tutti_dtype dtype, Factor factor) {
  best_level().scale(out, in, count, dtype, factor);
}

}  // namespace tutti
