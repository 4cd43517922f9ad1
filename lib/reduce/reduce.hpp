// The arithmetic of the collectives: one step's reduction, with the rules of
// docs/reference/numbers.md, in the best instruction set that this CPU has.
#pragma once

#include <tutti/tutti.h>

#include <cstddef>
#include <span>

#include "lib/reduce/factor.hpp"

namespace tutti {

struct Term {
  const std::byte* data;
  bool partial;  // Its elements have Reduction::partial_size bytes, not the caller's type's.
};

struct Reduction {
  // Combines two or more terms of `count` elements in the order S(0, terms.size()). The result is
  // partial if `ranks` is 0. Otherwise it is final: a mean is divided by `ranks`, and a wide sum is
  // rounded. Any alignment works, and `out` may be equal to a term whose elements have its size.
  // The calling thread's floating-point mode neither matters nor changes.
  void (*combine)(std::byte* out, std::span<const Term> terms, size_t count, int ranks);
  size_t partial_size;
};

// Whether the operator is defined for the type. Both must be valid enumerators.
bool can_reduce(tutti_dtype dtype, tutti_op op);

// Within a step, floats narrower than 32 bits are always added or multiplied as float32. Their
// partials are float32 too if `wide_partials` is set, and in any mean. The partials of an integer
// mean hold the exact sum of up to 2^20 ranks.
Reduction find_reduction(tutti_dtype dtype, tutti_op op, bool wide_partials);

// The size of a partial element, as a multiple of the size of the type's own.
int partial_ratio(tutti_dtype dtype, tutti_op op, bool wide_partials);

// out[i] = in[i] * factor, rounded to the type or, for integers, wrapped. A real factor is first
// rounded to float32, unless the type is made of float64. `out` may be equal to `in`.
void scale(std::byte* out, const std::byte* in, size_t count, tutti_dtype dtype, Factor factor);

}  // namespace tutti
