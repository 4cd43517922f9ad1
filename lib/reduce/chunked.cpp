// Cuts a reduction into chunks of elements, and each chunk into a tree of kernel calls.
#include "lib/reduce/chunked.hpp"

#include <algorithm>
#include <array>

namespace tutti {
namespace {

// Each level of the tree takes kernel_terms buffers on the stack.
struct alignas(64) Buffer {
  std::byte bytes[2048];
};

bool is_wide(const ChunkKernels& kernels, bool partial) {
  return kernels.size == kernels.wide_size || (partial && kernels.wide_partials);
}

// The elements [first, first + count) of every term.
struct Chunk {
  const ChunkKernels& kernels;
  size_t first;
  size_t count;

  // Writes wide elements. Only the last kernel call writes to `out`, which may thus be a term.
  void combine(std::byte* out, std::span<const Term> terms, int ranks) const {
    size_t group = 1;
    while (group * kernel_terms < terms.size()) group *= kernel_terms;
    std::array<Buffer, kernel_terms> buffers;
    std::array<Term, kernel_terms> groups;
    size_t used = 0;
    for (size_t at = 0; at < terms.size(); at += group, ++used) {
      const auto members = terms.subspan(at, std::min(group, terms.size() - at));
      groups[used] = {wide_result(members, buffers[used]), true};
    }
    kernels.kernel(out, {groups.data(), used}, count, ranks);
  }

  const std::byte* wide_result(std::span<const Term> terms, Buffer& buffer) const {
    if (terms.size() > 1) {
      combine(buffer.bytes, terms, 0);
    } else if (is_wide(kernels, terms[0].partial)) {
      return terms[0].data + first * kernels.wide_size;
    } else {
      kernels.widen(buffer.bytes, terms[0].data + first * kernels.size, count);
    }
    return buffer.bytes;
  }
};

}  // namespace

void combine_in_chunks(std::byte* out, std::span<const Term> terms, size_t count, int ranks,
                       const ChunkKernels& kernels) {
  const size_t most = sizeof(Buffer) / kernels.wide_size;
  for (size_t first = 0; first < count; first += most) {
    const Chunk chunk{kernels, first, std::min(most, count - first)};
    if (is_wide(kernels, ranks == 0)) {
      chunk.combine(out + first * kernels.wide_size, terms, ranks);
    } else {
      Buffer result;
      chunk.combine(result.bytes, terms, ranks);
      kernels.narrow(out + first * kernels.size, result.bytes, chunk.count);
    }
  }
}

}  // namespace tutti
