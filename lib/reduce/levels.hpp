// The instruction sets for which kernels.cpp is compiled. All give the same bits.
#pragma once

#include <string_view>
#include <vector>

#include "lib/reduce/reduce.hpp"

namespace tutti {

struct VectorLevel {
  std::string_view name;
  decltype(tutti::find_reduction)* find_reduction;
  decltype(tutti::scale)* scale;
};

// The levels that this CPU can run, best first.
std::vector<VectorLevel> vector_levels();

namespace baseline {
extern const VectorLevel level;
}
namespace avx2 {
extern const VectorLevel level;
}
namespace avx512 {
extern const VectorLevel level;
}

}  // namespace tutti
