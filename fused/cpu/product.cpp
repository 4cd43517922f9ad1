#include "fused/cpu/product.hpp"

#include <cstring>

#include "fused/cpu/lines.hpp"
#include "fused/cpu/threads.hpp"

namespace tutti::fused {
namespace {

using Layout = dnnl::memory::desc;
using Type = dnnl::memory::data_type;
using Order = dnnl::memory::format_tag;
using Dimension = dnnl::memory::dim;

constexpr size_t max_kernels = 256;

// Never destroyed, since a thread may multiply while the process exits.
const dnnl::engine& engine() {
  static const auto* const cpu = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *cpu;
}

// The bits of an instruction set include those of the sets that it extends.
bool has(dnnl::cpu_isa set) {
  static const auto effective = unsigned(dnnl::get_effective_cpu_isa());
  return (effective & unsigned(set)) == unsigned(set);
}

tutti_dtype multiplied_as(tutti_dtype dtype) {
  const bool is_native = dtype == TUTTI_BFLOAT16 && has(dnnl::cpu_isa::avx512_core_bf16);
  return is_native || dtype == TUTTI_INT8 ? dtype : TUTTI_FLOAT32;
}

bool is_halved(tutti_dtype dtype) {
  return dtype == TUTTI_INT8 && !has(dnnl::cpu_isa::avx512_core_vnni);
}

// Lines that lie an odd number of cache lines apart spread over all the sets of a cache. With a
// power of two instead, a gemm of few rows takes twice as long. But matmul's fast kernels take only
// dense lines.
Lines<std::byte> reserve_lines(Scratch& scratch, size_t count, size_t length, tutti_dtype dtype,
                               bool dense = false) {
  const size_t in_cache_line = 64 / size_of(dtype);
  const size_t spread = ((length + in_cache_line - 1) / in_cache_line | 1) * in_cache_line;
  const size_t stride = dense ? length : spread;
  return {scratch.reserve(count * stride * size_of(dtype)), count, length, stride, dtype};
}

bool goes_to_matmul(const Operand& b) { return b.blocked || b.matrix.dtype == TUTTI_BFLOAT16; }

Matrix to_read(const Lines<std::byte>& lines, bool transposed = false) {
  return {lines.data, lines.count, lines.length, lines.stride, lines.dtype, transposed};
}

bool is_empty(const Matrix& matrix) { return matrix.count == 0 || matrix.length == 0; }

Type type_of(tutti_dtype dtype) {
  if (dtype == TUTTI_INT8) return Type::s8;
  return dtype == TUTTI_BFLOAT16 ? Type::bf16 : Type::f32;
}

Layout layout_of(const Matrix& matrix) {
  dnnl::memory::dims strides{Dimension(matrix.stride), 1};
  if (matrix.transposed) std::swap(strides[0], strides[1]);
  return {{Dimension(matrix.rows()), Dimension(matrix.columns())}, type_of(matrix.dtype), strides};
}

Layout dense_layout(size_t rows, size_t columns, Type type, Order order = Order::ab) {
  return {{Dimension(rows), Dimension(columns)}, type, order};
}

dnnl::matmul::primitive_desc describe_product(size_t m, const Matrix& right, const Layout& b) {
  const Layout a = dense_layout(m, right.rows(), type_of(right.dtype));
  const Layout product = dense_layout(m, right.columns(), Type::f32);
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
#if DNNL_VERSION_MAJOR < 3
  return {dnnl::matmul::desc(a, b, product), attributes, engine()};
#else
  return {engine(), a, b, product, attributes};
#endif
}

// oneDNN chooses B's layout only for a whole product, but the layout serves any number of rows.
Layout blocked_layout(const Matrix& b) {
  const Layout any = dense_layout(b.rows(), b.columns(), type_of(b.dtype), Order::any);
  return describe_product(256, b, any).weights_desc();
}

void reorder(const Matrix& from, const Layout& layout, std::byte* to) {
  dnnl::memory source(layout_of(from), engine(), const_cast<std::byte*>(from.data));
  dnnl::memory target(layout, engine(), to);
  dnnl::stream stream(engine());
  dnnl::reorder(source, target).execute(stream, source, target);
  stream.wait();
}

void check(dnnl_status_t status) { dnnl::error::wrap_c_api(status, "oneDNN could not multiply"); }

void multiply_float32(const Matrix& a, const Matrix& b, float* out) {
  check(dnnl_sgemm('N', b.transposed ? 'T' : 'N', a.count, b.columns(), a.length, 1,
                   reinterpret_cast<const float*>(a.data), a.stride,
                   reinterpret_cast<const float*>(b.data), b.stride, 0, out, b.columns()));
}

void multiply_int8(const Matrix& a, const Matrix& b, float* out) {
  const int32_t no_offset = 0;
  check(dnnl_gemm_u8s8s32('N', b.transposed ? 'T' : 'N', 'F', a.count, b.columns(), a.length, 1,
                          reinterpret_cast<const uint8_t*>(a.data), a.stride, 0,
                          reinterpret_cast<const int8_t*>(b.data), b.stride, 0, 0,
                          reinterpret_cast<int32_t*>(out), b.columns(), &no_offset));
}

}  // namespace

Operand convert_b(const Matrix& b, Scratch& scratch) {
  if (is_empty(b)) return {b};
  if (is_halved(b.dtype)) {
    const auto halves = b.transposed ? reserve_lines(scratch, b.count, 2 * b.length, b.dtype)
                                     : reserve_lines(scratch, 2 * b.count, b.length, b.dtype);
    const size_t apart = b.transposed ? b.length : b.count * halves.stride;
    for_lines(b.count, b.length, [&](size_t line) {
      halve_line(b.line(line), halves.line(line), halves.line(line) + apart, b.length);
    });
    return {to_read(halves, b.transposed)};
  }
  if (multiplied_as(b.dtype) == b.dtype) return {b};
  const auto wide = reserve_lines(scratch, b.count, b.length, TUTTI_FLOAT32);
  for_lines(b.count, b.length, [&](size_t line) {
    widen_line(b.line(line), b.dtype, reinterpret_cast<float*>(wide.line(line)), b.length);
  });
  return {to_read(wide, b.transposed)};
}

Operand pack_b(const Operand& operand, Scratch& scratch) {
  const Matrix& b = operand.matrix;
  const size_t k = b.rows(), n = b.columns();
  if (is_empty(b)) return operand;
  // Only for AVX-512 has oneDNN kernels that multiply B where it lies, without packing it again.
  if (b.dtype != TUTTI_INT8 && has(dnnl::cpu_isa::avx512_core)) {
    const Layout layout = blocked_layout(b);
    std::byte* const data = scratch.reserve(layout.get_size());
    reorder(b, layout, data);
    return {{data, k, n, 0, b.dtype}, layout};
  }
  const bool transposed = b.dtype == TUTTI_INT8;
  const auto lines = reserve_lines(scratch, transposed ? n : k, transposed ? k : n, b.dtype);
  reorder(b, layout_of(to_read(lines, transposed)), lines.data);
  return {to_read(lines, transposed)};
}

bool serves_as_a(const Matrix& a, const Operand& b) {
  return a.dtype == multiplied_as(a.dtype) && a.dtype != TUTTI_INT8 &&
         (!goes_to_matmul(b) || a.stride == a.length);
}

Matrix convert_a(const Matrix& a, const Operand& b, const Tiling& tiling, size_t tile,
                 Scratch& scratch) {
  const tutti_dtype dtype = multiplied_as(a.dtype);
  const bool is_int8 = dtype == TUTTI_INT8, dense = goes_to_matmul(b);
  if (serves_as_a(a, b) && tiling.tiles() == 1) return a;

  const size_t rows = tiling.rows(tile);
  const size_t copies = is_halved(dtype) ? 2 : 1;
  const auto lines =
      reserve_lines(scratch, rows + (is_int8 ? 1 : 0), copies * a.length, dtype, dense);
  for (int rank = 0; rank < tiling.ranks() && a.length > 0; ++rank) {
    const Strip strip = tiling.strip(tile, rank);
    for_lines(strip.rows, a.length, [&](size_t row) {
      const std::byte* in = a.line(strip.row + row);
      std::byte* out = lines.line(strip.row_in_tile + row);
      if (is_int8) {
        for (size_t copy = 0; copy < copies; ++copy)
          shift_line(in, out + copy * a.length, a.length);
      } else if (dtype != a.dtype) {
        widen_line(in, a.dtype, reinterpret_cast<float*>(out), a.length);
      } else {
        std::memcpy(out, in, a.length * size_of(dtype));
      }
    });
  }
  if (is_int8) std::memset(lines.line(rows), 128, lines.length);
  return to_read(lines);
}

const Multiplier::Kernel& Multiplier::kernel_for(size_t m, const Operand& b) {
  const Matrix& right = b.matrix;
  const Key key{m,           right.count,      right.length,         right.stride,
                right.dtype, right.transposed, omp_get_max_threads()};
  if (const auto found = kernels_.find(key); found != kernels_.end()) return found->second;
  if (kernels_.size() == max_kernels) kernels_.clear();

  const auto product = describe_product(m, right, b.blocked ? *b.blocked : layout_of(right));
  const auto unbound = [](const Layout& layout) {
    return dnnl::memory(layout, engine(), DNNL_MEMORY_NONE);
  };
  return kernels_[key] = {dnnl::matmul(product),
                          {{DNNL_ARG_SRC, unbound(product.src_desc())},
                           {DNNL_ARG_WEIGHTS, unbound(product.weights_desc())},
                           {DNNL_ARG_DST, unbound(product.dst_desc())},
                           {DNNL_ARG_SCRATCHPAD, unbound(product.scratchpad_desc())}},
                          product.scratchpad_desc().get_size()};
}

void Multiplier::matmul(const Matrix& a, const Operand& b, float* out) {
  const Kernel& kernel = kernel_for(a.count, b);
  const auto bind = [&](int argument, const void* data) {
    kernel.arguments.at(argument).set_data_handle(const_cast<void*>(data));
  };
  bind(DNNL_ARG_SRC, a.data);
  bind(DNNL_ARG_WEIGHTS, b.matrix.data);
  bind(DNNL_ARG_DST, out);
  bind(DNNL_ARG_SCRATCHPAD, scratch_.reserve(kernel.scratch_bytes));
  if (!stream_) stream_ = dnnl::stream(engine());
  kernel.primitive.execute(stream_, kernel.arguments);
  stream_.wait();
}

void Multiplier::multiply(const Matrix& a, const Operand& b, float* out) {
  if (is_empty(a)) {
    std::fill_n(out, a.count * b.matrix.columns(), 0.0F);
  } else if (a.dtype == TUTTI_INT8) {
    multiply_int8(a, b.matrix, out);
  } else if (goes_to_matmul(b)) {
    matmul(a, b, out);
  } else {
    multiply_float32(a, b.matrix, out);
  }
}

}  // namespace tutti::fused
