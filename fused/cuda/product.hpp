// Matrix products by cuBLASLt, and the forms in which it must be given their operands.
//
// Its tensor cores want every line to start at a multiple of 16 bytes. For int8 it takes only
// lengths that are multiples of 4, and a B that is stored transposed. An operand that does not
// comply is copied, and padded with zeros.
#pragma once

#include <cublasLt.h>

#include "fused/cuda/driver.hpp"
#include "fused/problem.hpp"

namespace tutti::fused::cuda {

// k and n, with their padding.
size_t padded_k(size_t k, tutti_dtype dtype);
size_t padded_n(size_t n);

// Whether an operand can be multiplied without a copy.
bool serves_as_a(const Matrix& a);
bool serves_as_b(const Matrix& b);
// Returns a copy of B that `serves_as_b`.
Matrix copy_b(const Matrix& b, Memory& memory, const Kernels& kernels, CUstream stream);

class Multiplier {
 public:
  Multiplier();
  // Fills `out` with dense rows of float32, or for int8 of int32. Calls share a workspace, and so
  // must run one after another.
  void multiply(const Matrix& a, const Matrix& b, float* out, CUstream stream);

 private:
  detail::Handle<cublasLtContext, cublasLtDestroy> library_;
  detail::Handle<cublasLtMatmulPreferenceOpaque_t, cublasLtMatmulPreferenceDestroy> limits_;
  Memory workspace_;
};

}  // namespace tutti::fused::cuda
