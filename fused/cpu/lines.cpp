#include "fused/cpu/lines.hpp"

#include "fused/elements.hpp"

// The dynamic loader picks a clone before ThreadSanitizer has started, so its builds have none.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define TUTTI_VECTORISED [[gnu::target_clones("arch=x86-64-v4", "avx2", "default")]]
#else
#define TUTTI_VECTORISED
#endif

namespace tutti::fused {
namespace {

template <class Narrow>
[[gnu::always_inline]] inline void widen_each(const std::byte* in, float* out, size_t length) {
  for (size_t i = 0; i < length; ++i) out[i] = widen(reinterpret_cast<const Narrow*>(in)[i]);
}

template <class Narrow>
[[gnu::always_inline]] inline void narrow_each(const float* in, std::byte* out, size_t length) {
  for (size_t i = 0; i < length; ++i) narrow(in[i], reinterpret_cast<Narrow*>(out)[i]);
}

}  // namespace

TUTTI_VECTORISED void widen_line(const std::byte* in, tutti_dtype dtype, float* out,
                                 size_t length) {
  if (dtype == TUTTI_FLOAT16) return widen_each<Float16>(in, out, length);
  widen_each<Bfloat16>(in, out, length);
}

TUTTI_VECTORISED void shift_line(const std::byte* in, std::byte* out, size_t length) {
  for (size_t i = 0; i < length; ++i) out[i] = in[i] ^ std::byte{0x80};
}

TUTTI_VECTORISED void halve_line(const std::byte* in, std::byte* first, std::byte* second,
                                 size_t length) {
  for (size_t i = 0; i < length; ++i) {
    const auto whole = int8_t(in[i]);
    first[i] = std::byte(whole >> 1);
    second[i] = std::byte(whole - (whole >> 1));
  }
}

TUTTI_VECTORISED void add_bias_to_line(float* line, const double* bias, size_t length) {
  for (size_t i = 0; i < length; ++i) line[i] = biased(line[i], bias[i]);
}

TUTTI_VECTORISED void scale_line(float* line, const float* excess, const double* bias,
                                 const float* column_scale, float row_scale, size_t length) {
  for (size_t i = 0; i < length; ++i) {
    const auto product = int32_t(same_bits<uint32_t>(line[i]) - same_bits<uint32_t>(excess[i]));
    line[i] = biased(product, bias[i]) * column_scale[i] * row_scale;
  }
}

TUTTI_VECTORISED void narrow_line(const float* in, std::byte* out, tutti_dtype dtype,
                                  size_t length) {
  if (dtype == TUTTI_FLOAT16) return narrow_each<Float16>(in, out, length);
  if (dtype == TUTTI_BFLOAT16) return narrow_each<Bfloat16>(in, out, length);
  narrow_each<float>(in, out, length);
}

}  // namespace tutti::fused
