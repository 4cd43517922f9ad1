// The operators, on vectors of decoded values: `join` combines two, and `finish` is applied to the
// result of a step.
#pragma once

#include "lib/reduce/formats.hpp"

namespace tutti::TUTTI_LEVEL {

struct Operator {
  static auto finish(auto x, int /*ranks*/) { return x; }
};

struct Sum : Operator {
  static auto join(auto a, auto b) { return a + b; }
};

struct Product : Operator {
  static auto join(auto a, auto b) { return a * b; }
};

struct Min : Operator {
  static auto join(auto a, auto b) { return b < a ? b : a; }
};

struct Max : Operator {
  static auto join(auto a, auto b) { return b > a ? b : a; }
};

struct And : Operator {
  static auto join(auto a, auto b) { return a & b; }
};

struct Or : Operator {
  static auto join(auto a, auto b) { return a | b; }
};

struct Xor : Operator {
  static auto join(auto a, auto b) { return a ^ b; }
};

template <class Real>
struct FloatMean : Sum {
  static auto finish(auto sum, int ranks) {
    if (ranks == 0) return sum;
    // The reciprocal of a power of two is exact, and multiplying is faster.
    const auto divisor = static_cast<Real>(ranks);
    return (ranks & (ranks - 1)) == 0 ? sum * (1 / divisor) : sum / divisor;
  }
};

// The sum is unsigned, so that it wraps, and is divided as a T.
template <class T>
struct IntegerMean : Sum {
  template <class V>
  static V finish(V sum, int ranks) {
    return ranks == 0 ? sum : reinterpret_cast<V>(divide(reinterpret_cast<Vector<T>>(sum), ranks));
  }

  // No instruction divides vectors of integers. A quotient of floats has the same whole part if
  // they have bits to spare.
  [[gnu::noinline]] static Vector<T> divide(Vector<T> sum, int ranks) {
    using Exact =
        std::conditional_t<sizeof(T) == 8, T, std::conditional_t<sizeof(T) == 4, double, float>>;
    T values[lanes<Vector<T>>];
    std::memcpy(values, &sum, sizeof(sum));
    for (T& x : values) x = static_cast<T>(static_cast<Exact>(x) / static_cast<Exact>(ranks));
    std::memcpy(&sum, values, sizeof(sum));
    return sum;
  }
};

// In a vector of complex numbers, puts part First of each in its first lane and Second in its
// second.
template <size_t First, size_t Second, class V>
V parts(V x) {
  return [x]<size_t... I>(std::index_sequence<I...>) {
    return __builtin_shufflevector(x, x, (I - I % 2 + (I % 2 == 0 ? First : Second))...);
  }
  (std::make_index_sequence<lanes<V>>());
}

auto real(auto x) { return parts<0, 0>(x); }
auto imaginary(auto x) { return parts<1, 1>(x); }

// (p + qi)(r + si) = (pr - qs) + (ps + qr)i
struct ComplexProduct : Operator {
  template <class V>
  static V join(V a, V b) {
    V signs{};
#pragma GCC unroll 16
    for (size_t i = 0; i < lanes<V>; ++i) signs[i] = i % 2 == 0 ? -1 : 1;
    return real(a) * b + imaginary(a) * signs * parts<1, 0>(b);
  }
};

// The minimum or maximum of complex numbers, given as integers. The first NaN wins, and keeps its
// other part.
template <class L, bool Least>
struct ComplexChoice : Operator {
  template <class V>
  static V join(V a, V b) {
    const V better = Least ? ordinal<L>(b) < ordinal<L>(a) : ordinal<L>(b) > ordinal<L>(a);
    const V wins = real(better) | (real(a == b) & imaginary(better));
    return ((wins | has_nan(b)) & ~has_nan(a)) ? b : a;
  }

  static auto has_nan(auto x) { return is_nan<L>(x) | parts<1, 0>(is_nan<L>(x)); }
};

}  // namespace tutti::TUTTI_LEVEL
