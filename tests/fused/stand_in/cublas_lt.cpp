// A libcublasLt.so for machines with no GPU, whose products run on the streams of the stand-in for
// the driver. It has what tutti uses, for matrices stored by columns, and refuses all that NVIDIA's
// manual does not promise. Its one algorithm counts on as much alignment, and takes as much
// workspace, as the preferences allow. It cannot show which shapes the real one has kernels for.
#include <cublasLt.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <map>
#include <vector>

#include "tests/cuda/stand_in/stand_in.hpp"

struct cublasLtContext {
  CUcontext context;
};

namespace {

struct Layout {
  cudaDataType type;
  uint64_t rows, columns, stride;

  bool operator==(const Layout&) const = default;
  [[nodiscard]] size_t each() const {
    if (type == CUDA_R_8I) return 1;
    return type == CUDA_R_16F || type == CUDA_R_16BF ? 2 : 4;
  }
};

struct Product {
  cublasComputeType_t compute;
  cudaDataType scale;
  int32_t transposes_a = CUBLAS_OP_N;
};

struct Limits {
  uint64_t workspace = 0;
  uint32_t alignments[4]{256, 256, 256, 256};
};

template <class T>
T& as(const void* opaque) {
  return *static_cast<T*>(const_cast<void*>(opaque));
}

template <class Opaque, class T>
cublasStatus_t create(Opaque** handle, const T& value) {
  *handle = reinterpret_cast<Opaque*>(new T(value));
  return CUBLAS_STATUS_SUCCESS;
}

template <class T>
cublasStatus_t destroy(const void* handle) {
  delete &as<T>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t set(auto& field, const void* value, size_t size) {
  if (size != sizeof field) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(&field, value, size);
  return CUBLAS_STATUS_SUCCESS;
}

CUcontext current() {
  CUcontext context = nullptr;
  cuCtxGetCurrent(&context);
  return context;
}

bool is_aligned(const void* address, size_t bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

cublasStatus_t validate(cublasLtHandle_t library, const Product& product, const Layout& a,
                        const Layout& b, const Layout& c, const Layout& d) {
  if (library->context != current()) return CUBLAS_STATUS_NOT_INITIALIZED;
  const bool transposes = product.transposes_a == CUBLAS_OP_T, is_int8 = a.type == CUDA_R_8I;
  const uint64_t m = transposes ? a.columns : a.rows, k = transposes ? a.rows : a.columns;
  if (b.rows != k || d.rows != m || d.columns != b.columns || c != d || m * k * b.columns == 0) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  const cudaDataType sums = is_int8 ? CUDA_R_32I : CUDA_R_32F;
  const bool has_types = b.type == a.type && d.type == sums && product.scale == sums &&
                         product.compute == (is_int8 ? CUBLAS_COMPUTE_32I : CUBLAS_COMPUTE_32F);
  const bool suits_int8 = transposes && (m | k | a.stride | b.stride | d.stride) % 4 == 0;
  return has_types && (!is_int8 || suits_int8) ? CUBLAS_STATUS_SUCCESS
                                               : CUBLAS_STATUS_NOT_SUPPORTED;
}

std::byte* column_bytes(const void* matrix, const Layout& layout, size_t column) {
  return tutti::stand_in::translate(
      reinterpret_cast<CUdeviceptr>(matrix) + column * layout.stride * layout.each(),
      layout.rows * layout.each());
}

float read_float16(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float size = std::ldexp(float(exponent == 0 ? 2 * fraction : 1024 + fraction), exponent - 25);
  if (exponent == 31) size = fraction == 0 ? INFINITY : NAN;
  return bits >> 15 ? -size : size;
}

float read_element(const std::byte* bytes, cudaDataType type) {
  if (type == CUDA_R_8I) return as<int8_t>(bytes);
  if (type == CUDA_R_16F) return read_float16(as<uint16_t>(bytes));
  if (type == CUDA_R_16BF) return std::bit_cast<float>(uint32_t{as<uint16_t>(bytes)} << 16);
  return as<float>(bytes);
}

// Returns the elements as dense columns, or as dense rows.
template <class Sum>
std::vector<Sum> read_matrix(const void* matrix, const Layout& layout, bool by_columns) {
  std::vector<Sum> values(layout.rows * layout.columns);
  for (size_t column = 0; column < layout.columns; ++column) {
    const std::byte* bytes = column_bytes(matrix, layout, column);
    for (size_t row = 0; row < layout.rows; ++row) {
      values[by_columns ? column * layout.rows + row : row * layout.columns + column] =
          Sum(read_element(bytes + row * layout.each(), layout.type));
    }
  }
  return values;
}

template <class Sum>
std::function<void()> multiply(Sum alpha, bool transposes_a, const void* a, const Layout& of_a,
                               const void* b, const Layout& of_b, void* d, const Layout& of_d) {
  return [=] {
    const std::vector left = read_matrix<Sum>(a, of_a, transposes_a);
    const std::vector right = read_matrix<Sum>(b, of_b, true);
    const size_t k = of_b.rows;
    for (size_t column = 0; column < of_d.columns; ++column) {
      Sum* const out = &as<Sum>(column_bytes(d, of_d, column));
      for (size_t row = 0; row < of_d.rows; ++row) {
        Sum sum = 0;
        for (size_t i = 0; i < k; ++i) sum += left[row * k + i] * right[column * k + i];
        out[row] = alpha * sum;
      }
    }
  };
}

}  // namespace

const char* cublasLtGetStatusName(cublasStatus_t status) {
  static const std::map<cublasStatus_t, const char*> names{
      {CUBLAS_STATUS_NOT_INITIALIZED, "CUBLAS_STATUS_NOT_INITIALIZED"},
      {CUBLAS_STATUS_INVALID_VALUE, "CUBLAS_STATUS_INVALID_VALUE"},
      {CUBLAS_STATUS_NOT_SUPPORTED, "CUBLAS_STATUS_NOT_SUPPORTED"},
      {CUBLAS_STATUS_EXECUTION_FAILED, "CUBLAS_STATUS_EXECUTION_FAILED"}};
  return names.at(status);
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* lightHandle) {
  if (current() == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  return create(lightHandle, cublasLtContext{current()});
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t lightHandle) {
  return destroy<cublasLtContext>(lightHandle);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* matLayout, cudaDataType type,
                                          uint64_t rows, uint64_t cols, int64_t ld) {
  if (ld < int64_t(rows)) return CUBLAS_STATUS_INVALID_VALUE;
  return create(matLayout, Layout{type, rows, cols, uint64_t(ld)});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t matLayout) {
  return destroy<Layout>(matLayout);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* matmulDesc,
                                        cublasComputeType_t computeType, cudaDataType_t scaleType) {
  return create(matmulDesc, Product{computeType, scaleType});
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc,
                                              cublasLtMatmulDescAttributes_t attr, const void* buf,
                                              size_t sizeInBytes) {
  if (attr != CUBLASLT_MATMUL_DESC_TRANSA) return CUBLAS_STATUS_NOT_SUPPORTED;
  return set(as<Product>(matmulDesc).transposes_a, buf, sizeInBytes);
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmulDesc) {
  return destroy<Product>(matmulDesc);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* pref) {
  return create(pref, Limits());
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t pref,
                                                    cublasLtMatmulPreferenceAttributes_t attr,
                                                    const void* buf, size_t sizeInBytes) {
  auto& limits = as<Limits>(pref);
  if (attr == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
    return set(limits.workspace, buf, sizeInBytes);
  const unsigned matrix = attr - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
  if (matrix >= std::size(limits.alignments)) return CUBLAS_STATUS_NOT_SUPPORTED;
  return set(limits.alignments[matrix], buf, sizeInBytes);
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t pref) {
  return destroy<Limits>(pref);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t operationDesc, cublasLtMatrixLayout_t Adesc,
    cublasLtMatrixLayout_t Bdesc, cublasLtMatrixLayout_t Cdesc, cublasLtMatrixLayout_t Ddesc,
    cublasLtMatmulPreference_t preference, int requestedAlgoCount,
    cublasLtMatmulHeuristicResult_t heuristicResultsArray[], int* returnAlgoCount) {
  if (requestedAlgoCount <= 0) return CUBLAS_STATUS_INVALID_VALUE;
  const cublasStatus_t status = validate(lightHandle, as<Product>(operationDesc), as<Layout>(Adesc),
                                         as<Layout>(Bdesc), as<Layout>(Cdesc), as<Layout>(Ddesc));
  *returnAlgoCount = status == CUBLAS_STATUS_SUCCESS ? 1 : 0;
  heuristicResultsArray[0] = {.workspaceSize = as<Limits>(preference).workspace, .state = status};
  std::memcpy(&heuristicResultsArray[0].algo, preference, sizeof(Limits));
  return status;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t computeDesc,
                              const void* alpha, const void* A, cublasLtMatrixLayout_t Adesc,
                              const void* B, cublasLtMatrixLayout_t Bdesc, const void* beta,
                              const void* C, cublasLtMatrixLayout_t Cdesc, void* D,
                              cublasLtMatrixLayout_t Ddesc, const cublasLtMatmulAlgo_t* algo,
                              void* workspace, size_t workspaceSizeInBytes, cudaStream_t stream) {
  const auto& product = as<Product>(computeDesc);
  const Layout &a = as<Layout>(Adesc), &b = as<Layout>(Bdesc), &d = as<Layout>(Ddesc);
  const cublasStatus_t status = validate(lightHandle, product, a, b, as<Layout>(Cdesc), d);
  if (status != CUBLAS_STATUS_SUCCESS) return status;
  if (algo == nullptr || as<int32_t>(beta) != 0) return CUBLAS_STATUS_NOT_SUPPORTED;
  Limits limits;
  std::memcpy(static_cast<void*>(&limits), algo, sizeof limits);
  if (workspaceSizeInBytes < limits.workspace || !is_aligned(workspace, 256)) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  const void* const matrices[]{A, B, C, D};
  for (int index = 0; index < 4; ++index) {
    if (!is_aligned(matrices[index], std::max(limits.alignments[index], 4U))) {
      return CUBLAS_STATUS_NOT_SUPPORTED;
    }
  }

  const bool transposes = product.transposes_a == CUBLAS_OP_T;
  const auto work = a.type == CUDA_R_8I ? multiply(as<int32_t>(alpha), transposes, A, a, B, b, D, d)
                                        : multiply(as<float>(alpha), transposes, A, a, B, b, D, d);
  const CUresult result = tutti::stand_in::enqueue(stream, [=] {
    tutti::stand_in::translate(reinterpret_cast<CUdeviceptr>(workspace), limits.workspace);
    work();
  });
  return result == CUDA_SUCCESS ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}
