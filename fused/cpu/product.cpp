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

constexpr size_t most_kernels = 256;
// A multiple of the width of every float32 kernel, and narrow enough to stay in the L2 cache.
constexpr size_t panel_columns = 384;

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
// power of two instead, a product of few rows takes twice as long. But the fast kernels for
// bfloat16 take only dense lines.
Lines<std::byte> reserve_lines(Scratch& scratch, size_t count, size_t length, tutti_dtype dtype) {
  const size_t in_cache_line = 64 / size_of(dtype);
  const size_t spread = ((length + in_cache_line - 1) / in_cache_line | 1) * in_cache_line;
  const size_t stride = dtype == TUTTI_BFLOAT16 ? length : spread;
  return {scratch.reserve(count * stride * size_of(dtype)), count, length, stride, dtype};
}

Matrix to_read(const Lines<std::byte>& lines, bool transposed = false) {
  return {lines.data, lines.count, lines.length, lines.stride, lines.dtype, transposed};
}

bool is_empty(const Matrix& matrix) { return matrix.count == 0 || matrix.length == 0; }

Layout layout_of(const Matrix& matrix) {
  dnnl::memory::dims strides{Dimension(matrix.stride), 1};
  if (matrix.transposed) std::swap(strides[0], strides[1]);
  const Type of_floats = matrix.dtype == TUTTI_BFLOAT16 ? Type::bf16 : Type::f32;
  return {{Dimension(matrix.rows()), Dimension(matrix.columns())},
          matrix.dtype == TUTTI_INT8 ? Type::s8 : of_floats,
          strides};
}

Layout dense_layout(size_t rows, size_t columns, Type type, Order order = Order::ab) {
  return {{Dimension(rows), Dimension(columns)}, type, order};
}

// Of bfloat16.
dnnl::matmul::primitive_desc describe_product(size_t m, size_t k, size_t n, const Layout& b) {
  const Layout a = dense_layout(m, k, Type::bf16), product = dense_layout(m, n, Type::f32);
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
#if DNNL_VERSION_MAJOR < 3
  return {dnnl::matmul::desc(a, b, product), attributes, engine()};
#else
  return {engine(), a, b, product, attributes};
#endif
}

// oneDNN names its choice only for a whole product, but it serves for any number of rows.
Layout blocked_layout(size_t k, size_t n) {
  return describe_product(256, k, n, dense_layout(k, n, Type::bf16, Order::any)).weights_desc();
}

void reorder(const Matrix& from, const Layout& layout, std::byte* to) {
  dnnl::memory source(layout_of(from), engine(), const_cast<std::byte*>(from.data));
  dnnl::memory target(layout, engine(), to);
  dnnl::stream stream(engine());
  dnnl::reorder(source, target).execute(stream, source, target);
  stream.wait();
}

Matrix columns_of(Matrix matrix, size_t first, size_t count) {
  matrix.data += first * (matrix.transposed ? matrix.stride : 1) * size_of(matrix.dtype);
  (matrix.transposed ? matrix.count : matrix.length) = count;
  return matrix;
}

// The one that starts at `column`. Any other operand is a single panel.
Matrix panel_of(const Operand& b, size_t column) {
  Matrix panel = b.matrix;
  if (!b.in_panels) return panel;
  panel.data = panel.line(column / panel_columns * panel.count);
  panel.length = std::min(panel_columns, panel.length - column);
  return panel;
}

void check(dnnl_status_t status) { dnnl::error::wrap_c_api(status, "oneDNN could not multiply"); }

void multiply_float32(const Matrix& a, const Operand& b, float* out) {
  const size_t n = b.matrix.columns();
  for (size_t column = 0; column < n;) {
    const Matrix panel = panel_of(b, column);
    check(dnnl_sgemm('N', panel.transposed ? 'T' : 'N', a.count, panel.columns(), a.length, 1,
                     reinterpret_cast<const float*>(a.data), a.stride,
                     reinterpret_cast<const float*>(panel.data), panel.stride, 0, out + column, n));
    column += panel.columns();
  }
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
  if (b.dtype == TUTTI_INT8) {
    const auto lines = reserve_lines(scratch, n, k, b.dtype);
    reorder(b, layout_of(to_read(lines, true)), lines.data);
    return {to_read(lines, true)};
  }
  if (b.dtype == TUTTI_BFLOAT16) {
    const Layout layout = blocked_layout(k, n);
    std::byte* const data = scratch.reserve(layout.get_size());
    reorder(b, layout, data);
    return {{data, k, n, 0, b.dtype}, layout};
  }
  const size_t panels = (n + panel_columns - 1) / panel_columns;
  const auto lines = reserve_lines(scratch, panels * k, std::min(n, panel_columns), b.dtype);
  const Operand packed{.matrix = {lines.data, k, n, lines.stride, b.dtype}, .in_panels = true};
  for (size_t column = 0; column < n; column += panel_columns) {
    const Matrix panel = panel_of(packed, column);
    reorder(columns_of(b, column, panel.length), layout_of(panel),
            const_cast<std::byte*>(panel.data));
  }
  return packed;
}

Matrix convert_a(const Matrix& a, const Tiling& tiling, size_t tile, Scratch& scratch) {
  const tutti_dtype dtype = multiplied_as(a.dtype);
  const bool is_int8 = dtype == TUTTI_INT8;
  const bool serves = a.dtype == TUTTI_FLOAT32 || (dtype == TUTTI_BFLOAT16 && a.stride == a.length);
  if (serves && tiling.tiles() == 1) return a;

  const size_t rows = tiling.rows(tile);
  const size_t copies = is_halved(dtype) ? 2 : 1;
  const auto lines = reserve_lines(scratch, rows + (is_int8 ? 1 : 0), copies * a.length, dtype);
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
  const size_t k = right.rows(), n = right.columns(), threads = omp_get_max_threads();
  const std::array<size_t, 6> key{m, k, n, right.stride, right.transposed, threads};
  if (const auto found = kernels_.find(key); found != kernels_.end()) return found->second;
  if (kernels_.size() == most_kernels) kernels_.clear();

  const auto product = describe_product(m, k, n, b.blocked ? *b.blocked : layout_of(right));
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

void Multiplier::multiply_bfloat16(const Matrix& a, const Operand& b, float* out) {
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
  } else if (a.dtype == TUTTI_BFLOAT16) {
    multiply_bfloat16(a, b, out);
  } else {
    multiply_float32(a, b, out);
  }
}

}  // namespace tutti::fused
