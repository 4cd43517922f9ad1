// Ways to write a result that is too large to stay in the caches. An ordinary store first reads its
// cache line from memory; a streaming store does not, which halves the traffic.
#pragma once

#include "lib/reduce/reduce.hpp"

namespace tutti {

// Copies as memcpy does.
void stream_copy(std::byte* out, const std::byte* in, size_t bytes);

// As Reduction::combine, for a final result of `element_size` bytes an element. The terms are
// left pointing past their ends.
void stream_combination(const Reduction& reduction, size_t element_size, std::byte* out,
                        std::span<Term> terms, size_t count, int ranks);

}  // namespace tutti
