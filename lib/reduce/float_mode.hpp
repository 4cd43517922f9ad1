// Keeps the calling thread's floating-point mode out of the results. In the standard mode a thread
// rounds to nearest even, keeps denormals and traps on nothing.
#pragma once

#include <cstdint>

namespace tutti {

#if defined(__x86_64__)

using FloatMode = uint32_t;  // MXCSR
inline constexpr FloatMode standard_mode = 0x1f80;
inline constexpr FloatMode exception_flags = 0x3f;

inline FloatMode float_mode() { return __builtin_ia32_stmxcsr(); }
inline void set_float_mode(FloatMode mode) { asm volatile("ldmxcsr %0" : : "m"(mode) : "memory"); }

#elif defined(__aarch64__)

using FloatMode = uint64_t;  // FPCR
inline constexpr FloatMode standard_mode = 0;
inline constexpr FloatMode exception_flags = 0;

inline FloatMode float_mode() {
  FloatMode mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
inline void set_float_mode(FloatMode mode) {
  asm volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}

#else
#error "tutti supports x86-64 and aarch64"
#endif

// Reading the mode is cheap and setting it is not, so the kernels check it first.
inline bool mode_is_standard() { return (float_mode() & ~exception_flags) == standard_mode; }

// Compilers move arithmetic across a change of mode, but not out of an opaque call.
template <class... Arguments>
[[gnu::noinline]] static void call_in_standard_mode(void (*function)(Arguments...),
                                                    Arguments... arguments) {
  const FloatMode callers = float_mode();
  set_float_mode(standard_mode);
  const volatile auto unknown = function;
  unknown(arguments...);
  set_float_mode(callers);
}

}  // namespace tutti
