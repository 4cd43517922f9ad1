// The arithmetic around a product, one element at a time. The CPU and the GPU share this code.
// A compiler can turn each of its branches into a vector select.
#pragma once

#include <tutti/tutti.h>

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define TUTTI_HOST_DEVICE __host__ __device__ inline
#else
#define TUTTI_HOST_DEVICE inline
#endif

namespace tutti::fused {

enum class Float16 : uint16_t {};
enum class Bfloat16 : uint16_t {};

template <class To, class From>
TUTTI_HOST_DEVICE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

inline constexpr uint32_t sign_bit = 0x8000'0000;
inline constexpr uint32_t infinity_bits = 0x7f80'0000;
// The difference between the exponent biases of float32 and float16, in the exponent's position.
inline constexpr uint32_t rebias = (127 - 15) << 23;
// The last bit of 0.5 is worth the smallest float16, so its fraction can hold a denormal's code.
inline constexpr uint32_t half_bits = 0x3f00'0000;

// Drops the low `count` bits, rounding to nearest even.
TUTTI_HOST_DEVICE uint32_t round_off(uint32_t bits, int count) {
  return (bits + (1U << (count - 1)) - 1 + ((bits >> count) & 1)) >> count;
}

TUTTI_HOST_DEVICE float widen(Bfloat16 x) { return same_bits<float>(uint32_t(x) << 16); }
TUTTI_HOST_DEVICE float widen(Float16 x) {
  const uint32_t size = uint32_t(x) & 0x7fff;
  const auto denormal = same_bits<uint32_t>(same_bits<float>(half_bits | size) - 0.5F);
  const uint32_t normal = (size << 13) + (size < 0x7c00 ? rebias : 2 * rebias);
  return same_bits<float>((size < 0x400 ? denormal : normal) | (uint32_t(x) << 16 & sign_bit));
}

TUTTI_HOST_DEVICE void narrow(float x, float& out) { out = x; }
TUTTI_HOST_DEVICE void narrow(float x, Bfloat16& out) {
  const auto bits = same_bits<uint32_t>(x);
  out = Bfloat16((bits & ~sign_bit) > infinity_bits ? 0x7fc0 : round_off(bits, 16));
}
TUTTI_HOST_DEVICE void narrow(float x, Float16& out) {
  const auto bits = same_bits<uint32_t>(x);
  const uint32_t size = bits & ~sign_bit;
  const uint32_t denormal = same_bits<uint32_t>(same_bits<float>(size) + 0.5F) - half_bits;
  uint32_t code = size < rebias + (1 << 23) ? denormal : round_off(size - rebias, 13);
  code = code < 0x7c00 ? code : 0x7c00;
  out = Float16((size > infinity_bits ? 0x7e00 : code) | (bits & sign_bit) >> 16);
}

// Adding -0.0 changes nothing, not even the sign of a zero.
inline constexpr double no_bias = -0.0;

// A double holds any int32 product with its int32 bias, so that sum is rounded only once.
TUTTI_HOST_DEVICE float biased(double value, double bias) { return float(value + bias); }

// Dereferences a pointer. The tests' stand-in for CUDA passes an accessor that checks each address.
struct DirectAccess {
  template <class T>
  TUTTI_HOST_DEVICE T& operator()(T* pointer) const {
    return *pointer;
  }
};

template <class At = DirectAccess>
TUTTI_HOST_DEVICE double bias_at(const void* bias, tutti_dtype dtype, size_t column, At at = {}) {
  if (bias == nullptr) return no_bias;
  if (dtype == TUTTI_INT32) return at(static_cast<const int32_t*>(bias) + column);
  if (dtype == TUTTI_FLOAT16) return widen(at(static_cast<const Float16*>(bias) + column));
  if (dtype == TUTTI_BFLOAT16) return widen(at(static_cast<const Bfloat16*>(bias) + column));
  return at(static_cast<const float*>(bias) + column);
}

}  // namespace tutti::fused
