// Vectors as wide as the registers of the instruction set being compiled for, and the way in which
// every kernel walks over memory with them.
#pragma once

#include <bit>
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

template <class T, size_t Lanes>
struct VectorOf {
  using Type [[gnu::vector_size(Lanes * sizeof(T))]] = T;
};

// Operators work lane by lane, a comparison gives lanes of all ones or all zeros, and a
// reinterpret_cast between vectors of one size keeps the bits.
template <class T, size_t Lanes = register_size / sizeof(T)>
using Vector = typename VectorOf<T, Lanes>::Type;

template <class V>
using Lane = std::remove_cvref_t<decltype(V{}[0])>;

template <class V>
inline constexpr size_t lanes = sizeof(V) / sizeof(Lane<V>);

template <size_t Size>
using Unsigned = std::conditional_t<
    Size == 1, uint8_t,
    std::conditional_t<Size == 2, uint16_t, std::conditional_t<Size == 4, uint32_t, uint64_t>>>;

template <class T>
T read(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

// Twice the lanes, the new ones zero.
template <class V, size_t... I>
auto pad(V half, std::index_sequence<I...>) {
  return __builtin_shufflevector(half, V{}, I...);
}

// Reads the first `count` lanes, a power of two, and nothing beyond. The rest are zero. The vector
// is built in registers, as a wide load stalls if narrow stores have just filled its memory.
template <class V, size_t Lanes = lanes<V>>
[[gnu::always_inline]] inline V load(const std::byte* from, size_t count) {
  constexpr size_t size = Lanes * sizeof(Lane<V>);
  if constexpr (Lanes > 1) {
    if (count < Lanes) {
      if constexpr (size > 16) {
        return pad(load<Vector<Lane<V>, Lanes / 2>>(from, count),
                   std::make_index_sequence<Lanes>());
      } else {
        return load<V, Lanes / 2>(from, count);
      }
    }
  }
  if constexpr (size == sizeof(V)) {
    return read<V>(from);
  } else {
    using Word = Unsigned<size>;
    return reinterpret_cast<V>(Vector<Word, sizeof(V) / size>{read<Word>(from)});
  }
}

// Writes the first `count` lanes, a power of two.
template <class V, size_t Lanes = lanes<V>>
[[gnu::always_inline]] inline void store(std::byte* to, size_t count, V value) {
  if constexpr (Lanes > 1) {
    if (count < Lanes) return store<V, Lanes / 2>(to, count, value);
  }
  std::memcpy(to, &value, Lanes * sizeof(Lane<V>));
}

// Covers `count` lanes with calls of step(first, count): whole vectors, and then ever smaller
// powers of two. The last lanes thus meet the same instructions as the first.
template <class V, size_t Unroll, class Step>
[[gnu::always_inline]] inline void for_each_step(size_t count, Step step) {
  size_t at = 0;
  for (; count - at >= Unroll * lanes<V>; at += Unroll * lanes<V>) {
#pragma GCC unroll 4
    for (size_t i = 0; i < Unroll; ++i) step(at + i * lanes<V>, lanes<V>);
  }
  while (at < count) {
    const size_t piece = count - at >= lanes<V> ? lanes<V> : std::bit_floor(count - at);
    step(at, piece);
    at += piece;
  }
}

}  // namespace tutti::TUTTI_LEVEL
