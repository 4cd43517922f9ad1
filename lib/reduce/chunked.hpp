// The reductions that one loop over registers does not cover: those of many terms, and most of
// those that mix two sizes of element. They go through buffers that stay in the first-level cache.
#pragma once

#include "lib/reduce/reduce.hpp"

namespace tutti {

// The most terms that a kernel takes. As a power of two, it splits terms where S(a, b) does.
inline constexpr size_t kernel_terms = 8;

using Combine = decltype(Reduction::combine);
using Convert = void (*)(std::byte* out, const std::byte* in, size_t count);

struct ChunkKernels {
  Combine kernel;    // Works on wide elements, and is given at most kernel_terms terms.
  size_t wide_size;  // The size of those elements.
  size_t size;       // The size of the caller's elements. The fields below apply if it is smaller.
  Convert widen = nullptr;
  Convert narrow = nullptr;
  bool wide_partials = false;
};

// Does the work of Reduction::combine.
void combine_in_chunks(std::byte* out, std::span<const Term> terms, size_t count, int ranks,
                       const ChunkKernels& kernels);

}  // namespace tutti
