// Matrix products by oneDNN, and the forms in which it must be given their operands.
//
// - Float16 is widened to float32, and so is bfloat16 unless the CPU has instructions for it.
// - Int8 goes to the integer gemm, since matmul may pass an int32 through float32. The gemm is
//   fastest with an unsigned A, so 128 is added to A, and an extra row of 128s yields the excess.
// - Without VNNI, pairs of byte products saturate in 16 bits unless B lies from -64 to 64. So B is
//   split in two such halves, and [A A] times those, stacked, is the exact product.
#pragma once

#include <dnnl.hpp>
#include <map>

#include "fused/cpu/scratch.hpp"
#include "fused/tiling.hpp"

namespace tutti::fused {

// B, in a form that oneDNN multiplies. It points into the caller's matrix or into scratch memory.
struct Operand {
  Matrix matrix;
  // Packed floats may have a layout of oneDNN's, and then `matrix` has no stride.
  std::optional<dnnl::memory::desc> blocked;
};

Operand convert_b(const Matrix& b, Scratch& scratch);
// A copy of a converted B, in the layout that is multiplied fastest.
Operand pack_b(const Operand& operand, Scratch& scratch);
// Whether A can be multiplied without a copy.
bool serves_as_a(const Matrix& a, const Operand& b);
// The rows of A that belong to a tile, in the form that goes with B.
Matrix convert_a(const Matrix& a, const Operand& b, const Tiling& tiling, size_t tile,
                 Scratch& scratch);

class Multiplier {
 public:
  // Fills `out` with dense rows of float32, or for int8 of int32.
  void multiply(const Matrix& a, const Operand& b, float* out);

 private:
  // oneDNN compiles a matmul kernel for each shape and each number of threads.
  using Key = std::tuple<size_t, size_t, size_t, size_t, tutti_dtype, bool, int>;
  struct Kernel {
    dnnl::matmul primitive;
    std::unordered_map<int, dnnl::memory> arguments;
    size_t scratch_bytes;
  };
  const Kernel& kernel_for(size_t m, const Operand& b);
  void matmul(const Matrix& a, const Operand& b, float* out);

  std::map<Key, Kernel> kernels_;
  dnnl::stream stream_;
  Scratch scratch_;
};

}  // namespace tutti::fused
