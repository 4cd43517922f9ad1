#include "fused/cuda/product.hpp"

#include <fmt/core.h>

#define TUTTI_CUBLAS(function, ...) check(function(__VA_ARGS__), #function)

namespace tutti::fused::cuda {
namespace {

constexpr uint32_t alignment = 16;
// NVIDIA advises this size for Hopper and later.
constexpr uint64_t workspace_bytes = 32 << 20;

void check(cublasStatus_t status, const char* function) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw Error(TUTTI_SYSTEM_ERROR,
              fmt::format("{} gave {}", function, cublasLtGetStatusName(status)));
}

size_t round_up(size_t length, size_t unit) { return (length + unit - 1) / unit * unit; }

bool is_aligned(const Matrix& matrix) {
  const size_t line_bytes = matrix.stride * size_of(matrix.dtype);
  return (reinterpret_cast<uintptr_t>(matrix.data) | line_bytes) % alignment == 0;
}

cudaDataType type_of(tutti_dtype dtype) {
  if (dtype == TUTTI_INT8) return CUDA_R_8I;
  if (dtype == TUTTI_INT32) return CUDA_R_32I;
  if (dtype == TUTTI_FLOAT16) return CUDA_R_16F;
  return dtype == TUTTI_BFLOAT16 ? CUDA_R_16BF : CUDA_R_32F;
}

// cuBLASLt stores by columns, so to it each line is a column.
auto layout_of(const Matrix& matrix) {
  cublasLtMatrixLayout_t layout = nullptr;
  TUTTI_CUBLAS(cublasLtMatrixLayoutCreate, &layout, type_of(matrix.dtype), matrix.length,
               matrix.count, matrix.stride);
  return detail::Handle<cublasLtMatrixLayoutOpaque_t, cublasLtMatrixLayoutDestroy>(layout);
}

}  // namespace

// A k of 0 is padded too, and then gives its product of zeros like any other.
size_t padded_k(size_t k, tutti_dtype dtype) {
  return round_up(std::max<size_t>(k, 1), alignment / size_of(dtype));
}

size_t padded_n(size_t n) { return round_up(n, alignment / sizeof(Float16)); }

bool serves_as_a(const Matrix& a) {
  return is_aligned(a) && a.length == padded_k(a.length, a.dtype);
}

bool serves_as_b(const Matrix& b) {
  return is_aligned(b) && b.rows() == padded_k(b.rows(), b.dtype) &&
         b.columns() == padded_n(b.columns()) && (b.transposed || b.dtype != TUTTI_INT8);
}

Matrix copy_b(const Matrix& b, Memory& memory, const Kernels& kernels, CUstream stream) {
  const bool transposed = b.transposed || b.dtype == TUTTI_INT8,
             transposes = transposed != b.transposed;
  const size_t k = padded_k(b.rows(), b.dtype), n = padded_n(b.columns());
  const size_t count = transposed ? n : k, length = transposed ? k : n;
  std::byte* const data = memory.reserve(k * n * size_of(b.dtype));
  kernels.launch(stream, Copy{.rows = uint32_t(count),
                              .columns = uint32_t(length),
                              .to = data,
                              .from = b.data,
                              .from_rows = uint32_t(transposes ? b.length : b.count),
                              .from_columns = uint32_t(transposes ? b.count : b.length),
                              .row_step = transposes ? 1 : b.stride,
                              .column_step = transposes ? b.stride : 1,
                              .element_size = uint32_t(size_of(b.dtype))});
  return {data, count, length, length, b.dtype, transposed};
}

Multiplier::Multiplier() {
  cublasLtHandle_t library = nullptr;
  TUTTI_CUBLAS(cublasLtCreate, &library);
  library_.reset(library);
  cublasLtMatmulPreference_t limits = nullptr;
  TUTTI_CUBLAS(cublasLtMatmulPreferenceCreate, &limits);
  limits_.reset(limits);
  const auto limit = [&](cublasLtMatmulPreferenceAttributes_t what, auto value) {
    TUTTI_CUBLAS(cublasLtMatmulPreferenceSetAttribute, limits, what, &value, sizeof value);
  };
  limit(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
  // By default cuBLASLt assumes an alignment of 256 bytes.
  limit(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment);
  limit(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment);
  limit(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment);
  limit(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment);
}

// Seen by columns, every matrix is its own transpose, so this asks for B times A.
void Multiplier::multiply(const Matrix& a, const Matrix& b, float* out, CUstream stream) {
  const bool is_int8 = a.dtype == TUTTI_INT8;
  const tutti_dtype sums = is_int8 ? TUTTI_INT32 : TUTTI_FLOAT32;
  cublasLtMatmulDesc_t product = nullptr;
  TUTTI_CUBLAS(cublasLtMatmulDescCreate, &product,
               is_int8 ? CUBLAS_COMPUTE_32I : CUBLAS_COMPUTE_32F, type_of(sums));
  const detail::Handle<cublasLtMatmulDescOpaque_t, cublasLtMatmulDescDestroy> owner(product);
  const int32_t operation = b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
  TUTTI_CUBLAS(cublasLtMatmulDescSetAttribute, product, CUBLASLT_MATMUL_DESC_TRANSA, &operation,
               sizeof operation);
  const auto left = layout_of(b), right = layout_of(a);
  const auto result = layout_of({nullptr, a.count, b.columns(), b.columns(), sums});

  // cuBLASLt caches its heuristics, so asking on every call costs little.
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  TUTTI_CUBLAS(cublasLtMatmulAlgoGetHeuristic, library_.get(), product, left.get(), right.get(),
               result.get(), result.get(), limits_.get(), 1, &best, &found);
  if (found == 0) check(CUBLAS_STATUS_NOT_SUPPORTED, "cublasLtMatmulAlgoGetHeuristic");

  const int32_t one = is_int8 ? 1 : same_bits<int32_t>(1.0F), zero = 0;
  TUTTI_CUBLAS(cublasLtMatmul, library_.get(), product, &one, b.data, left.get(), a.data,
               right.get(), &zero, out, result.get(), out, result.get(), &best.algo,
               workspace_.reserve(workspace_bytes), workspace_bytes, stream);
}

}  // namespace tutti::fused::cuda
