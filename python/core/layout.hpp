// Copies between arrays whose elements lie in different orders. None of this needs the GIL.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace tutti::python {

// Copies between a strided array and the C-contiguous staging array that the library reads or
// writes.
struct StridedCopy {
  uintptr_t staging;
  uintptr_t array;
  size_t width;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;  // of the array, in bytes
  // The bytes of an element whose top bit is flipped, in a view that PyTorch negates or conjugates.
  std::vector<size_t> sign_bytes;
  bool to_array = true;

  void operator()() const;
};

// From this many elements on, the PyTorch backend's ranks agree on a tensor's layout.
// For a smaller tensor, a copy costs little more than that exchange.
inline constexpr size_t min_layout_elements = size_t{1} << 18;

// The order of a dense array's elements in memory: the number of axes, the length of each, and the
// axes from the outermost to the innermost. With no axes the layout is C order, whatever the shape.
inline constexpr size_t max_axes = 8;
using Layout = std::array<int64_t, 1 + 2 * max_axes>;

// Moves an array's elements, in place, between this rank's layout and the ranks' common one.
struct Relayout {
  uintptr_t memory;
  size_t count;
  size_t width;
  Layout local;
  // The address of two Layouts: the bitwise or of the ranks' proposals, and the bitwise or of their
  // complements. The common layout is the proposed one if all are equal, and otherwise C order.
  uintptr_t proposals;
  bool to_common;

  void operator()() const;
};

}  // namespace tutti::python
