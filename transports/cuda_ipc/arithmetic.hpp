// The rules of docs/reference/numbers.md for one element at a time, for a GPU or for the host. A
// format decodes what is stored into a value that `join` can combine, and encodes the result. It
// must be compiled without fused multiply-adds.
#pragma once

#include <tutti/tutti.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define TUTTI_INLINE __device__ __forceinline__
#define TUTTI_OUTLINE inline __device__ __noinline__
#else
#define TUTTI_INLINE inline
#define TUTTI_OUTLINE inline
#endif

namespace tutti::cuda {

template <class To, class From>
TUTTI_INLINE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class Real>
struct Complex {
  Real real;
  Real imaginary;
};

// Maps floats to integers of the same order, with -0 below +0.
template <class Real>
TUTTI_INLINE auto ordinal(Real x) {
  using Bits = std::conditional_t<sizeof x == 4, int32_t, int64_t>;
  constexpr Bits magnitude = sizeof x == 4 ? INT32_MAX : INT64_MAX;
  const auto bits = bits_as<Bits>(x);
  return bits < 0 ? bits ^ magnitude : bits;
}

template <class T>
TUTTI_INLINE bool is_nan(T x) {
  if constexpr (std::is_arithmetic_v<T>) {
    return x != x;  // NOLINT(misc-redundant-expression)
  } else {
    return is_nan(x.real) || is_nan(x.imaginary);
  }
}

template <class T>
TUTTI_INLINE bool is_below(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return a < b;
  } else if constexpr (std::is_floating_point_v<T>) {
    return ordinal(a) < ordinal(b);
  } else {
    return is_below(a.real, b.real) ||
           (!is_below(b.real, a.real) && is_below(a.imaginary, b.imaginary));
  }
}

template <tutti_op Op, class T>
TUTTI_INLINE T join(T a, T b) {
  if constexpr (Op == TUTTI_MIN || Op == TUTTI_MAX) {
    // The first NaN wins.
    const bool better = Op == TUTTI_MIN ? is_below(b, a) : is_below(a, b);
    return (better || is_nan(b)) && !is_nan(a) ? b : a;
  } else if constexpr (std::is_same_v<T, __int128_t>) {
    return a + b;
  } else if constexpr (std::is_integral_v<T>) {
    using Wrapping = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
    const auto x = static_cast<Wrapping>(a);  // NOLINT(bugprone-signed-char-misuse)
    const auto y = static_cast<Wrapping>(b);  // NOLINT(bugprone-signed-char-misuse)
    return static_cast<T>(Op == TUTTI_SUM ? x + y : x * y);
  } else if constexpr (std::is_floating_point_v<T>) {
    return Op == TUTTI_SUM ? a + b : a * b;
  } else if constexpr (Op == TUTTI_SUM) {
    return {a.real + b.real, a.imaginary + b.imaginary};
  } else {
    return {a.real * b.real - a.imaginary * b.imaginary,
            a.real * b.imaginary + a.imaginary * b.real};
  }
}

// No GPU divides in one instruction, and a copy of the routine for each lane is slow to compile.
template <class T>
TUTTI_OUTLINE T quotient(T x, T by) {
  return x / by;
}

template <class T>
struct Plain {
  using Stored = T;
  using Value = T;
  static TUTTI_INLINE T decode(T x) { return x; }
  static TUTTI_INLINE T encode(T x, bool /*saturates*/) { return x; }
};

// For the mean of integers: a sum that cannot wrap.
template <class T>
struct ExactSum {
  using Stored = T;
  using Value = std::conditional_t<sizeof(T) == 8, __int128_t, int64_t>;
  static TUTTI_INLINE Value decode(T x) { return x; }
  static TUTTI_INLINE T encode(Value x, bool /*saturates*/) { return static_cast<T>(x); }
};

// As 0 and 1, so that `or` is the maximum, `and` the minimum, and parity the last bit of the sum.
struct Bool {
  using Stored = uint8_t;
  using Value = uint8_t;
  static TUTTI_INLINE uint8_t decode(uint8_t x) { return x != 0 ? 1 : 0; }
  static TUTTI_INLINE uint8_t encode(uint8_t x, bool /*saturates*/) { return x & 1; }
};

// Drops the low `Bits` bits, rounding to nearest even.
template <int Bits>
TUTTI_INLINE uint32_t rounded_off(uint32_t x) {
  return (x + ((1U << (Bits - 1)) - 1) + ((x >> Bits) & 1)) >> Bits;
}

struct Bfloat16 {
  using Stored = uint16_t;
  using Value = float;
  static TUTTI_INLINE float decode(uint16_t x) { return bits_as<float>(uint32_t{x} << 16); }
  static TUTTI_INLINE uint16_t encode(float x, bool /*saturates*/) {
    return is_nan(x) ? 0x7fff : rounded_off<16>(bits_as<uint32_t>(x));
  }
};

// A float with a smaller range than float32. Only those of one byte saturate.
template <class Code, int FractionBits, bool HasInfinity>
struct SmallFloat {
  using Stored = Code;
  using Value = float;

  static constexpr int sign_bit = 8 * sizeof(Code) - 1;
  static constexpr int shift = 23 - FractionBits;
  static constexpr uint32_t nan = (1U << sign_bit) - 1;
  static constexpr uint32_t last_number =
      HasInfinity ? nan >> FractionBits << FractionBits : nan - 1;
  static constexpr uint32_t last_finite = HasInfinity ? last_number - 1 : last_number;
  static constexpr uint32_t first_normal = 1U << FractionBits;
  static constexpr uint32_t rebias = (128U - (1U << (sign_bit - FractionBits - 1))) << 23;
  // The last bit of this float32 is worth the smallest denormal, so adding it does the rounding.
  static constexpr uint32_t anchor = rebias + ((shift + 1U) << 23);

  static TUTTI_INLINE float decode(Code code) {
    const uint32_t size = code & nan;
    uint32_t bits = (size << shift) + rebias;
    if (size < first_normal) {
      bits = bits_as<uint32_t>(bits_as<float>(anchor | size) - bits_as<float>(uint32_t{anchor}));
    }
    if (size > last_finite) bits |= 0x7f800000;
    return bits_as<float>(bits | uint32_t{code} >> sign_bit << 31);
  }

  static TUTTI_INLINE Code encode(float x, bool saturates) {
    const auto bits = bits_as<uint32_t>(x);
    const uint32_t size = bits & 0x7fffffff;
    uint32_t code = rounded_off<shift>(size - rebias);
    if (size < rebias + (1U << 23)) {
      code = bits_as<uint32_t>(bits_as<float>(size) + bits_as<float>(uint32_t{anchor})) - anchor;
    }
    const uint32_t limit = saturates && sizeof(Code) == 1 ? +last_finite : +last_number;
    if (code > limit) code = limit;
    if (is_nan(x)) code = nan;
    return code | bits >> 31 << sign_bit;
  }
};

using E4m3 = SmallFloat<uint8_t, 3, false>;
using E5m2 = SmallFloat<uint8_t, 2, true>;

#ifdef __CUDACC__
struct Float16 {
  using Stored = uint16_t;
  using Value = float;
  static TUTTI_INLINE float decode(uint16_t code) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(code));
    return x;
  }
  static TUTTI_INLINE uint16_t encode(float x, bool /*saturates*/) {
    uint16_t code;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(x));
    return code;
  }
};
#else
using Float16 = SmallFloat<uint16_t, 10, true>;
#endif

}  // namespace tutti::cuda
