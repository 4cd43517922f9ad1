// The type of the elements that the harness times: float32, or bfloat16 with -DYARDSTICK_BFLOAT16.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace yardstick {

struct BFloat16 {
  BFloat16() = default;
  // Rounds to nearest even. The sum of two bfloat16 is never a NaN that this would make infinite.
  explicit BFloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    bits = static_cast<uint16_t>((wide + 0x7fff + ((wide >> 16) & 1)) >> 16);
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};

#ifdef YARDSTICK_BFLOAT16
using Element = BFloat16;
#else
using Element = float;
#endif
constexpr bool is_bfloat16 = std::is_same_v<Element, BFloat16>;

// The operator for libraries that have no bfloat16. `out` may be `a` or `b`. The loop takes two
// elements as one 32-bit word, so the compiler vectorises it with shifts and masks, and no shuffle.
[[gnu::target_clones("arch=x86-64-v4", "default")]] inline void sum_bfloat16(void* out,
                                                                             const void* a,
                                                                             const void* b,
                                                                             size_t count) {
  using Pair [[gnu::may_alias, gnu::aligned(2)]] = uint32_t;
  const auto sum = [](uint32_t x, uint32_t y) {
    const auto wide = std::bit_cast<uint32_t>(std::bit_cast<float>(x) + std::bit_cast<float>(y));
    return wide + 0x7fff + ((wide >> 16) & 1);
  };
  constexpr uint32_t high = 0xffff0000;
#pragma GCC ivdep
  for (size_t i = 0; i < count / 2; ++i) {
    const uint32_t x = static_cast<const Pair*>(a)[i], y = static_cast<const Pair*>(b)[i];
    static_cast<Pair*>(out)[i] = (sum(x & high, y & high) & high) | sum(x << 16, y << 16) >> 16;
  }
  if (count % 2 != 0) {
    const auto last = [count](const void* from) {
      return static_cast<float>(static_cast<const BFloat16*>(from)[count - 1]);
    };
    static_cast<BFloat16*>(out)[count - 1] = BFloat16(last(a) + last(b));
  }
}

}  // namespace yardstick
