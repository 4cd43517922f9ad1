// The kernels before and after a product. Each is a pass over a matrix that writes every element
// once. Memory is accessed through `at`, so that tests can run this source on the CPU.
#pragma once

#include "fused/elements.hpp"

namespace tutti::fused::cuda {

inline constexpr uint32_t pass_threads = 256;

// Strips of equal height that lie at equal distances, taken as one stack of rows.
struct Stack {
  uint32_t height = UINT32_MAX;
  uint32_t distance = 0;

  [[nodiscard]] TUTTI_HOST_DEVICE size_t row(uint32_t index) const {
    return size_t{index / height} * distance + index % height;
  }
};

// Gathers, transposes and pads with zeros. Steps are in elements.
struct Copy {
  static constexpr const char* kernel = "tutti_fused_copy";

  uint32_t rows, columns;
  void* to;  // Has no padding between rows.
  const void* from;
  uint32_t from_rows, from_columns;
  size_t row_step, column_step;
  uint32_t element_size;
  Stack stack;

  template <class T>
  TUTTI_HOST_DEVICE void move(auto at, uint32_t row, uint32_t column) const {
    const bool inside = row < from_rows && column < from_columns;
    const size_t index = stack.row(row) * row_step + column * column_step;
    at(static_cast<T*>(to) + size_t{row} * columns + column) =
        inside ? at(static_cast<const T*>(from) + index) : T{};
  }

  TUTTI_HOST_DEVICE void operator()(auto at, uint32_t row, uint32_t column) const {
    if (element_size == 1) return move<uint8_t>(at, row, column);
    if (element_size == 2) return move<uint16_t>(at, row, column);
    move<uint32_t>(at, row, column);
  }
};

// Adds a bias to float32 or int32, scales the sum and rounds it. `to` may equal `from`.
struct Finish {
  static constexpr const char* kernel = "tutti_fused_finish";

  uint32_t rows, columns;
  void* to;
  size_t to_stride;
  tutti_dtype to_dtype;
  const float* from;
  size_t from_stride;
  bool from_int32;
  const void* bias;
  tutti_dtype bias_dtype;
  const float* column_scale;
  const float* row_scale;
  Stack stack;  // Maps a row to its index in `row_scale`.

  TUTTI_HOST_DEVICE void operator()(auto at, uint32_t row, uint32_t column) const {
    const float given = at(from + row * from_stride + column);
    float value = biased(from_int32 ? double(same_bits<int32_t>(given)) : double(given),
                         bias_at(bias, bias_dtype, column, at));
    if (column_scale != nullptr) value *= at(column_scale + column);
    if (row_scale != nullptr) value *= at(row_scale + stack.row(row));

    const size_t index = row * to_stride + column;
    if (to_dtype == TUTTI_FLOAT16) return narrow(value, at(static_cast<Float16*>(to) + index));
    if (to_dtype == TUTTI_BFLOAT16) return narrow(value, at(static_cast<Bfloat16*>(to) + index));
    narrow(value, at(static_cast<float*>(to) + index));
  }
};

// One thread's share of a pass: a column, in every `row_step`th row.
TUTTI_HOST_DEVICE void sweep(const auto& pass, auto at, uint32_t column, uint32_t row,
                             uint32_t row_step) {
  for (; column < pass.columns && row < pass.rows; row += row_step) pass(at, row, column);
}

}  // namespace tutti::fused::cuda
