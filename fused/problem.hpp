// A call whose arguments have been checked.
#pragma once

#include <tutti/fused.h>

#include <cstddef>
#include <string_view>

namespace tutti::fused {

// Only for the types that a call may name.
constexpr size_t size_of(tutti_dtype dtype) {
  if (dtype == TUTTI_INT8) return 1;
  return dtype == TUTTI_FLOAT16 || dtype == TUTTI_BFLOAT16 ? 2 : 4;
}
std::string_view name_of(tutti_dtype dtype);

// A matrix as it is stored: a transposed k x n one has n lines of length k.
template <class Byte>
struct Lines {
  Byte* data = nullptr;
  size_t count = 0;
  size_t length = 0;
  size_t stride = 0;  // In elements.
  tutti_dtype dtype = TUTTI_FLOAT32;
  bool transposed = false;

  [[nodiscard]] Byte* line(size_t index) const { return data + index * stride * size_of(dtype); }
  [[nodiscard]] size_t rows() const { return transposed ? length : count; }
  [[nodiscard]] size_t columns() const { return transposed ? count : length; }
};
using Matrix = Lines<const std::byte>;

struct Problem {
  size_t m, k, n;
  Matrix a;
  Matrix b;  // Empty if the call has prepacked weights.
  const tutti_weights* weights;
  Lines<std::byte> out;
  const void* bias_before;
  const void* bias_after;
  tutti_dtype bias_dtype;
  const float* row_scale;
  const float* column_scale;
  tutti_fused_mode mode;
  size_t tiles;
  tutti_options options;

  // Whether the reduce-scatter can write straight to `out`, with no bias or conversion to follow.
  [[nodiscard]] bool sums_into_out() const {
    return out.dtype == TUTTI_FLOAT32 && out.stride == n && bias_after == nullptr;
  }
  // Where the sum of this rank's strip goes: to `out`, or else to where the strip lies.
  [[nodiscard]] float* place_of_sum(size_t row_in_out, float* strip) const {
    return sums_into_out() ? reinterpret_cast<float*>(out.line(row_in_out)) : strip;
  }
};

// Each of these throws if it refuses an argument.
tutti_options check_options(const tutti_options* given);
Matrix check_b(const tutti_matmul* matmul);
Problem check_problem(const tutti_matmul* matmul, const tutti_options* options, int rank, int size);

}  // namespace tutti::fused

// Each backend derives a class from this that holds B in its own packed form.
struct tutti_weights {
  tutti_weights(const tutti::fused::Matrix& b, tutti_memory where)
      : k(b.rows()), n(b.columns()), dtype(b.dtype), memory(where) {}
  virtual ~tutti_weights() = default;

  size_t k, n;
  tutti_dtype dtype;
  tutti_memory memory;
};
