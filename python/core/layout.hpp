// Copies between arrays whose elements lie in different orders. None of this needs the GIL.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace tutti::python {

// Copies between a strided array and the C-contiguous stand-in that the library reads or writes.
struct Copy {
  uintptr_t stand_in;
  uintptr_t array;
  size_t width;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;  // of the array, in bytes
  // The bytes of an element whose top bit is flipped, in a view that PyTorch negates or conjugates.
  std::vector<size_t> sign_bytes;
  bool to_array = true;

  void operator()() const;
};

// From this many elements on, the PyTorch backend's ranks agree on a tensor's order in memory.
// Below it, a copy costs little more than that round.
inline constexpr size_t ordered_elements = size_t{1} << 18;

// The order of a dense array's elements in memory: the number of axes, the length of each, and the
// axes from the outermost to the innermost. With no axes it is C's order, whatever the shape.
inline constexpr size_t most_axes = 8;
using Order = std::array<int64_t, 1 + 2 * most_axes>;

// Moves an array's elements, in place, between this rank's order and the ranks' common one.
struct Reorder {
  uintptr_t memory;
  size_t count;
  size_t width;
  Order mine;
  // The address of two Orders: the bitwise or of those that the ranks propose, and that of their
  // complements. The common order is the proposed one if all are equal, and otherwise C's.
  uintptr_t proposals;
  bool to_common;

  void operator()() const;
};

}  // namespace tutti::python
