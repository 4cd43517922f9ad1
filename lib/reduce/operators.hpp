// The operators, on vectors of decoded values: `join` combines two, and `finisher` makes the
// function that turns the joined value into a result.
#pragma once

#include "lib/reduce/formats.hpp"

namespace tutti::TUTTI_LEVEL {

struct Operator {
  static auto finisher(int /*ranks*/) {
    return [](auto x) { return x; };
  }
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
  static auto finisher(int ranks) {
    // The reciprocal of a power of two is exact, and multiplying is faster.
    const bool exact = (ranks & (ranks - 1)) == 0;
    const auto divisor = static_cast<Real>(ranks == 0 ? 1 : ranks);
    return [=, reciprocal = 1 / divisor](auto sum) {
      return exact ? sum * reciprocal : sum / divisor;
    };
  }
};

// Shuffles each complex number of a vector into (part First, part Second).
template <size_t First, size_t Second, size_t... I>
auto parts(auto x, std::index_sequence<I...>) {
  return __builtin_shufflevector(x, x, (I - I % 2 + (1 - I % 2) * First + I % 2 * Second)...);
}

template <class V>
using Indices = std::make_index_sequence<length<V>>;

auto real(auto x) { return parts<0, 0>(x, Indices<decltype(x)>()); }
auto imaginary(auto x) { return parts<1, 1>(x, Indices<decltype(x)>()); }
auto swapped(auto x) { return parts<1, 0>(x, Indices<decltype(x)>()); }

// (p + qi)(r + si) = (pr - qs) + (ps + qr)i
struct ComplexProduct : Operator {
  template <class V>
  static V join(V a, V b) {
    V signs{};
#pragma GCC unroll 16
    for (size_t i = 0; i < length<V>; ++i) signs[i] = i % 2 == 0 ? -1 : 1;
    return real(a) * b + imaginary(a) * signs * swapped(b);
  }
};

// The minimum or maximum of complex numbers, given as integers. The first NaN wins, and keeps its
// other part.
template <class L, bool Least>
struct ComplexChoice : Operator {
  template <class V>
  static V join(V a, V b) {
    const V better = ordinal<L>(Least ? b : a) < ordinal<L>(Least ? a : b);
    const V wins = real(better) | (real(a == b) & imaginary(better));
    return ((wins | has_nan(b)) & ~has_nan(a)) ? b : a;
  }

  static auto has_nan(auto x) { return is_nan<L>(x) | swapped(is_nan<L>(x)); }
};

}  // namespace tutti::TUTTI_LEVEL
