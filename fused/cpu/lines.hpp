// The loops over one line of a matrix, before and after a product.
#pragma once

#include "fused/problem.hpp"

namespace tutti::fused {

// Converts float16 or bfloat16 to float32.
void widen_line(const std::byte* in, tutti_dtype dtype, float* out, size_t length);
// Adds 128 to each int8.
void shift_line(const std::byte* in, std::byte* out, size_t length);
// Writes each int8 as the sum of two that lie from -64 to 64.
void halve_line(const std::byte* in, std::byte* first, std::byte* second, size_t length);

void add_bias_to_line(float* line, const double* bias, size_t length);
// Turns int32 products, each too large by its `excess` modulo 2^32, into scaled floats in place.
void scale_line(float* line, const float* excess, const double* bias, const float* column_scale,
                float row_scale, size_t length);
void narrow_line(const float* in, std::byte* out, tutti_dtype dtype, size_t length);

}  // namespace tutti::fused
