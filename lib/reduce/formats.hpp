// How elements lie in memory, and the form in which they are combined. A format has a vector type
// Stored, and functions that decode it into values for an operator and encode the result.
#pragma once

#include <bit>
#include <limits>

#include "lib/reduce/vectors.hpp"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace tutti::TUTTI_LEVEL {

using Floats = Vector<float>;
using Doubles = Vector<double>;
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;
using Halves = Vector<uint16_t, length<Floats>>;

template <class T>
struct Plain {
  using Stored = Vector<T>;
  static Stored decode(Stored x) { return x; }
  static Stored encode(Stored x) { return x; }
};

// Integers of up to 32 bits as float64, for a mean. The sum of 2^20 of them is below 2^53, so it is
// exact, and its rounded quotient has the whole part of the true one. No instruction divides
// vectors of integers.
template <class T>
struct IntegerAsDouble {
  using Stored = Vector<T, length<Doubles>>;
  // The CPU converts only between float64 and 32 bits.
  using Extended = Vector<std::conditional_t<sizeof(T) == 4, T, int32_t>, length<Doubles>>;
  static Doubles decode(Stored x) {
    return __builtin_convertvector(__builtin_convertvector(x, Extended), Doubles);
  }
  // Rounds toward zero.
  static Stored encode(Doubles x) {
    return __builtin_convertvector(__builtin_convertvector(x, Extended), Stored);
  }
};

// Any byte but zero is true.
struct Bool {
  using Stored = Vector<int8_t>;
  static Stored decode(Stored x) { return x != 0; }
  static Stored encode(Stored x) { return x & 1; }
};

// A float's layout: a sign bit, then the exponent, then the fraction.
template <class Code, int FractionBits, bool HasInfinity = true>
struct Layout {
  using Bits = Code;
  static constexpr int fraction_bits = FractionBits;
  static constexpr int sign_bit = 8 * sizeof(Bits) - 1;
  static constexpr int bias = (1 << (sign_bit - fraction_bits - 1)) - 1;
  static constexpr Bits magnitude = std::numeric_limits<Bits>::max();  // A mask, and a NaN.
  static constexpr Bits last_number =
      HasInfinity ? magnitude >> fraction_bits << fraction_bits : magnitude - 1;
  static constexpr Bits last_finite = HasInfinity ? last_number - 1 : last_number;
};

using E4m3Layout = Layout<int8_t, 3, false>;
using E5m2Layout = Layout<int8_t, 2>;
using Bfloat16Layout = Layout<int16_t, 7>;
using Float16Layout = Layout<int16_t, 10>;
using Float32Layout = Layout<int32_t, 23>;
using Float64Layout = Layout<int64_t, 52>;

template <class L, class V>
V is_nan(V bits) {
  return (bits & L::magnitude) > L::last_number;
}

// Maps floats to integers of the same order, with -0 below +0. It is its own inverse.
template <class L, class V>
V ordinal(V bits) {
  return bits ^ ((bits < 0) & L::magnitude);
}

// Floats as integers for a minimum or a maximum. A NaN becomes the integer that always wins, which
// in turn encodes as a NaN.
template <class L, bool NanIsLeast>
struct Ordered {
  using Stored = Vector<typename L::Bits>;
  static Stored decode(Stored x) {
    constexpr typename L::Bits winner = NanIsLeast ? ~L::magnitude : L::magnitude;
    return is_nan<L>(x) ? winner : ordinal<L>(x);
  }
  static Stored encode(Stored x) { return ordinal<L>(x); }
};

// Biases x so that dropping its low `Bits` bits rounds to nearest even.
template <int Bits, class V>
V round_off(V x) {
  return x + ((1 << (Bits - 1)) - 1) + ((x >> Bits) & 1);
}

// A float with a smaller range than float32, converted in software.
template <class L, bool Saturates>
struct SmallFloat {
  using Stored = Vector<Unsigned<sizeof(typename L::Bits)>, length<Floats>>;

  static constexpr int shift = Float32Layout::fraction_bits - L::fraction_bits;
  static constexpr int32_t rebias = (Float32Layout::bias - L::bias) << Float32Layout::fraction_bits;
  static constexpr int32_t first_normal = 1 << L::fraction_bits;
  // The last bit of this float32 is worth the smallest denormal of L. Its fraction can thus hold
  // the code of a denormal, and the CPU's addition does the rounding.
  static constexpr int32_t anchor_bits = rebias + ((shift + 1) << Float32Layout::fraction_bits);
  static constexpr float anchor = std::bit_cast<float>(anchor_bits);

  static Floats decode(Stored stored) {
    const Ints code = __builtin_convertvector(__builtin_convertvector(stored, Halves), Ints);
    const Ints size = code & L::magnitude;
    const Floats denormal = reinterpret_cast<Floats>(size | anchor_bits) - anchor;
    Ints bits = size < first_normal ? reinterpret_cast<Ints>(denormal) : (size << shift) + rebias;
    bits |= (size > L::last_finite) & Float32Layout::last_number;
    return reinterpret_cast<Floats>(bits | (code >> L::sign_bit << Float32Layout::sign_bit));
  }

  static Stored encode(Floats x) {
    constexpr int32_t limit = Saturates ? L::last_finite : L::last_number;
    const auto bits = reinterpret_cast<Ints>(x);
    const Ints size = bits & Float32Layout::magnitude;
    const Ints denormal =
        reinterpret_cast<Ints>(reinterpret_cast<Floats>(size) + anchor) - anchor_bits;
    const Ints normal = round_off<shift>(size - rebias) >> shift;
    Ints code = normal < first_normal ? denormal : normal;
    code = code > limit ? limit : code;
    code |= (is_nan<Float32Layout>(bits) & L::magnitude) | ((bits < 0) & (1 << L::sign_bit));
    return __builtin_convertvector(__builtin_convertvector(code, Halves), Stored);
  }
};

using E4m3 = SmallFloat<E4m3Layout, true>;
using E5m2 = SmallFloat<E5m2Layout, true>;

#if defined(__AVX512F__)
// The forms without a mask draw a false warning from g++ 12.
struct Float16 {
  using Stored = Halves;
  static Floats decode(Stored x) {
    return _mm512_maskz_cvtph_ps(0xffff, reinterpret_cast<__m256i>(x));
  }
  static Stored encode(Floats x) {
    return reinterpret_cast<Stored>(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
  }
};
#elif defined(__AVX2__)
struct Float16 {
  using Stored = Halves;
  static Floats decode(Stored x) { return _mm256_cvtph_ps(reinterpret_cast<__m128i>(x)); }
  static Stored encode(Floats x) {
    return reinterpret_cast<Stored>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
};
#elif defined(__aarch64__)
struct Float16 {
  using Stored = Halves;
  static Floats decode(Stored x) { return vcvt_f32_f16(reinterpret_cast<float16x4_t>(x)); }
  static Stored encode(Floats x) { return reinterpret_cast<Stored>(vcvt_f16_f32(x)); }
};
#else
using Float16 = SmallFloat<Float16Layout, false>;
#endif

// g++ 12 makes four shuffles of the portable form, where one instruction does it.
inline Words zero_extended(Halves x) {
#if defined(__AVX512F__)
  return reinterpret_cast<Words>(_mm512_maskz_cvtepu16_epi32(0xffff, reinterpret_cast<__m256i>(x)));
#elif defined(__AVX2__)
  return reinterpret_cast<Words>(_mm256_cvtepu16_epi32(reinterpret_cast<__m128i>(x)));
#else
  return __builtin_convertvector(x, Words);
#endif
}

// The upper half of a float32.
struct Bfloat16 {
  using Stored = Halves;
  static Floats decode(Stored x) { return reinterpret_cast<Floats>(zero_extended(x) << 16); }
  static Stored encode(Floats x) {
    const Words rounded = round_off<16>(reinterpret_cast<Words>(x)) >> 16;
    const Ints nan = is_nan<Float32Layout>(reinterpret_cast<Ints>(x));
    return __builtin_convertvector(rounded | reinterpret_cast<Words>(nan), Stored);
  }
};

// A faster bfloat16 for when no float32 is read or written, so that the order of scalars is free:
// shifts and masks then do the work of shuffles. The low bits of any NaN that can arise are zero,
// so rounding leaves it a NaN.
struct Bfloat16Pairs {
  using Stored = Vector<uint16_t>;
  static Pair<Floats> decode(Stored x) {
    const auto pairs = reinterpret_cast<Words>(x);
    return {reinterpret_cast<Floats>(pairs << 16), reinterpret_cast<Floats>(pairs & 0xffff0000)};
  }
  static Stored encode(Pair<Floats> x) {
    const Words low = round_off<16>(reinterpret_cast<Words>(x.first));
    const Words high = round_off<16>(reinterpret_cast<Words>(x.second));
    return reinterpret_cast<Stored>((low >> 16) | (high & 0xffff0000));
  }
};

}  // namespace tutti::TUTTI_LEVEL
