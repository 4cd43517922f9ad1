// Vectors as wide as the registers of the instruction set being compiled for, and the way in which
// every kernel walks over memory with them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

namespace tutti::TUTTI_LEVEL {

#if defined(__AVX512F__)
inline constexpr size_t register_size = 64;
#elif defined(__AVX2__)
inline constexpr size_t register_size = 32;
#else
inline constexpr size_t register_size = 16;
#endif

template <class T, size_t Length>
struct VectorOf {
  using Type [[gnu::vector_size(Length * sizeof(T))]] = T;
};

// Operators work scalar by scalar, a comparison gives scalars of all ones or all zeros, and a
// reinterpret_cast between vectors of one size keeps the bits.
template <class T, size_t Length = register_size / sizeof(T)>
using Vector = typename VectorOf<T, Length>::Type;

template <class V>
using Scalar = std::remove_cvref_t<decltype(V{}[0])>;

template <class V>
inline constexpr size_t length = sizeof(V) / sizeof(Scalar<V>);

template <size_t Size>
using Unsigned = std::conditional_t<
    Size == 1, uint8_t,
    std::conditional_t<Size == 2, uint16_t, std::conditional_t<Size == 4, uint32_t, uint64_t>>>;

// Two vectors that go through the same arithmetic.
template <class V>
struct Pair {
  V first;
  V second;

  Pair operator+(Pair other) const { return {first + other.first, second + other.second}; }
  Pair operator*(Pair other) const { return {first * other.first, second * other.second}; }
  Pair operator*(float factor) const { return {first * factor, second * factor}; }
  Pair operator/(float divisor) const { return {first / divisor, second / divisor}; }
};

template <class T>
T read(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

// Doubles a vector's length, filling it with zeros.
template <class V, size_t... I>
auto pad(V half, std::index_sequence<I...>) {
  return __builtin_shufflevector(half, V{}, I...);
}

// A number of scalars that is known at compile time.
template <size_t N>
using Count = std::integral_constant<size_t, N>;

// Reads the first N scalars, a power of two, and nothing beyond. The rest are zero. The vector is
// built in registers, because a wide load stalls if narrow stores have just filled its memory.
template <class V, size_t N>
V load(const std::byte* from, Count<N> count) {
  constexpr size_t size = N * sizeof(Scalar<V>);
  if constexpr (size == sizeof(V)) {
    return read<V>(from);
  } else if constexpr (sizeof(V) > 16) {
    using Half = Vector<Scalar<V>, length<V> / 2>;
    return pad(load<Half>(from, count), std::make_index_sequence<length<V>>());
  } else {
    using Word = Unsigned<size>;
    return reinterpret_cast<V>(Vector<Word, sizeof(V) / size>{read<Word>(from)});
  }
}

template <class V, size_t N>
void store(std::byte* to, Count<N>, V value) {
  std::memcpy(to, &value, N * sizeof(Scalar<V>));
}

// Calls function(Count<count>()), for a power of two that is at most N.
template <size_t N>
auto with_constant(size_t count, auto function) {
  if constexpr (N > 1) {
    if (count < N) return with_constant<N / 2>(count, function);
  }
  return function(Count<N>());
}

// A load and a store for a count that is known only at run time. All kernels share these.
template <class V>
[[gnu::noinline]] V load(const std::byte* from, size_t count) {
  return with_constant<length<V>>(count, [=](auto n) { return load<V>(from, n); });
}

template <class V>
[[gnu::noinline]] void store(std::byte* to, size_t count, V value) {
  with_constant<length<V>>(count, [=](auto n) { store(to, n, value); });
}

// Covers the scalars [at, end), fewer than 2N, with calls of step(first, count) whose counts are
// falling powers of two. A buffer's tail thus goes through the same instructions as its head.
// Constant counts are a few nanoseconds faster, and cost a copy of the step each.
template <size_t N, bool Constant>
void in_pieces(size_t at, size_t end, auto step) {
  if constexpr (Constant) {
    if (end - at >= N) {
      step(at, Count<N>());
      at += N;
    }
    if constexpr (N > 1) {
      if (at != end) in_pieces<N / 2, true>(at, end, step);
    }
  } else {
    for (size_t piece = N; at < end; at += piece) {
      while (piece > end - at) piece /= 2;
      step(at, piece);
    }
  }
}

}  // namespace tutti::TUTTI_LEVEL
