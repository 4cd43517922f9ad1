#include "lib/reduce/streaming.hpp"

#include <algorithm>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace tutti {
namespace {

constexpr size_t line = 64;

size_t bytes_to_line(const std::byte* at) { return -reinterpret_cast<uintptr_t>(at) % line; }

#if defined(__x86_64__)

// Only whole lines are streamed, since part of one would cost a read after all.
void stream_out(std::byte* out, const std::byte* in, size_t bytes) {
  size_t at = std::min(bytes, bytes_to_line(out));
  if (at > 0) std::memcpy(out, in, at);
  for (; bytes - at >= line; at += line) {
    auto* to = reinterpret_cast<__m128i*>(out + at);
    const auto* from = reinterpret_cast<const __m128i*>(in + at);
    for (int i = 0; i < 4; ++i) _mm_stream_si128(to + i, _mm_loadu_si128(from + i));
  }
  if (at < bytes) std::memcpy(out + at, in + at, bytes - at);
}

// Streaming stores are the only ones that a later store with release order could overtake.
void store_fence() { _mm_sfence(); }

#else

// Arm's cores notice a run of whole lines, and stream it automatically.
void stream_out(std::byte* out, const std::byte* in, size_t bytes) { std::memcpy(out, in, bytes); }
void store_fence() {}

#endif

}  // namespace

void stream_copy(std::byte* out, const std::byte* in, size_t bytes) {
  stream_out(out, in, bytes);
  store_fence();
}

// The chunks are so short that the reads of one overlap with the writes of the last.
void stream_combination(const Reduction& reduction, size_t element_size, std::byte* out,
                        std::span<Term> terms, size_t count, int ranks) {
  alignas(line) std::byte chunk[2048];
  while (count > 0) {
    const size_t bytes = sizeof chunk - reinterpret_cast<uintptr_t>(out) % line;
    const size_t part = std::min(count, bytes / element_size);
    reduction.combine(chunk, terms, part, ranks);
    stream_out(out, chunk, part * element_size);
    for (Term& term : terms)
      term.data += part * (term.partial ? reduction.partial_size : element_size);
    out += part * element_size;
    count -= part;
  }
  store_fence();
}

}  // namespace tutti
