// Checks a call's arguments, so that the backends may trust every size.
#include "fused/problem.hpp"

#include <fmt/format.h>

#include <cstring>
#include <tutti/tutti.hpp>

namespace tutti::fused {
namespace {

// oneDNN and cuBLASLt count in int32.
constexpr size_t max_length = INT32_MAX / 2;
// One more product of -128 and -128 would overflow an int32.
constexpr size_t max_int8_k = INT32_MAX / (128 * 128);
// Far beyond any memory, and far enough from an overflow.
constexpr size_t max_elements = size_t{1} << 48;
constexpr size_t max_struct_size = 4096;

template <class... Arguments>
[[noreturn, gnu::cold]] void refuse(fmt::format_string<Arguments...> text, Arguments... arguments) {
  throw Error(TUTTI_INVALID_ARGUMENT, fmt::vformat(text, fmt::make_format_args(arguments...)));
}

// A program built for another version passes a shorter struct, or a longer one.
template <class Struct>
Struct read_struct(const Struct* given, const char* name) {
  if (given == nullptr) refuse("{} is null", name);
  const size_t size = given->struct_size;
  if (size < sizeof size || size > max_struct_size) {
    refuse("the struct_size of {0} is {1}, but must be sizeof(tutti_{0})", name, size);
  }
  Struct result{};
  const size_t known = std::min(size, sizeof result);
  std::memcpy(&result, given, known);
  if (std::ranges::any_of(std::span(reinterpret_cast<const char*>(given) + known, size - known),
                          std::identity())) {
    throw Error(TUTTI_UNSUPPORTED,
                fmt::format("{} sets a field that this version of tutti lacks", name));
  }
  result.struct_size = sizeof result;
  return result;
}

void check_type(tutti_dtype dtype, const char* name, std::optional<tutti_dtype> other = {}) {
  if (dtype == TUTTI_FLOAT32 || dtype == TUTTI_FLOAT16 || dtype == TUTTI_BFLOAT16) return;
  if (dtype == other) return;
  if (name_of(dtype).empty()) refuse("{} is {}, which is no tutti_dtype", name, int(dtype));
  throw Error(TUTTI_UNSUPPORTED,
              fmt::format("{} is {}, but must be {}{}float32, float16 or bfloat16", name,
                          name_of(dtype), other ? name_of(*other) : "", other ? ", " : ""));
}

void check_length(size_t length, const char* name) {
  if (length > max_length) refuse("{} is {}, but must be at most {}", name, length, max_length);
}

template <class Byte>
Lines<Byte> check_lines(Lines<Byte> lines, const char* name) {
  if (lines.stride == 0) lines.stride = lines.length;
  if (lines.stride < lines.length || lines.stride > max_length) {
    refuse("ld{} is {}, but must be from the length of a stored row, {}, to {}", name, lines.stride,
           lines.length, max_length);
  }
  if (lines.count * lines.stride > max_elements) refuse("{} is too large for any memory", name);
  if (lines.count == 0 || lines.length == 0) return lines;
  if (lines.data == nullptr) refuse("{} is null", name);
  if (reinterpret_cast<uintptr_t>(lines.data) % size_of(lines.dtype) != 0) {
    refuse("{} is not aligned for {}", name, name_of(lines.dtype));
  }
  return lines;
}

Matrix check_matrix(const void* data, size_t count, size_t length, size_t stride, tutti_dtype dtype,
                    const char* name) {
  return check_lines<const std::byte>(
      {static_cast<const std::byte*>(data), count, length, stride, dtype}, name);
}

// The addresses from a matrix's first byte to the end of its last line.
std::pair<uintptr_t, uintptr_t> extent_of(const auto& lines) {
  if (lines.count == 0 || lines.length == 0) return {};
  const auto begin = reinterpret_cast<uintptr_t>(lines.data);
  return {begin, begin + ((lines.count - 1) * lines.stride + lines.length) * size_of(lines.dtype)};
}

void check_apart(const Matrix& in, const Lines<std::byte>& out, const char* name) {
  const auto [in_begin, in_end] = extent_of(in);
  const auto [out_begin, out_end] = extent_of(out);
  if (in_begin < out_end && out_begin < in_end) refuse("{} and out overlap", name);
}

void check_vector(const void* data, size_t length, tutti_dtype dtype, const Lines<std::byte>& out,
                  const char* name) {
  if (data != nullptr) check_apart(check_matrix(data, 1, length, 0, dtype, name), out, name);
}

void check_k_and_n(const tutti_matmul& given) {
  check_type(given.dtype, "dtype", TUTTI_INT8);
  check_length(given.k, "k");
  check_length(given.n, "n");
  if (given.dtype == TUTTI_INT8 && given.k > max_int8_k) {
    refuse("k is {}, but an int32 holds a product of int8 only up to {}", given.k, max_int8_k);
  }
}

Matrix b_of(const tutti_matmul& given) {
  const bool transposed = given.b_transposed != 0;
  Matrix b = check_matrix(given.b, transposed ? given.n : given.k, transposed ? given.k : given.n,
                          given.ldb, given.dtype, "b");
  b.transposed = transposed;
  return b;
}

void check_weights(const tutti_matmul& given, tutti_memory memory) {
  const tutti_weights& weights = *given.weights;
  if (given.b != nullptr) refuse("b and weights are both given");
  if (weights.k != given.k || weights.n != given.n || weights.dtype != given.dtype) {
    refuse("the weights are {} x {} {}, but the call needs {} x {} {}", weights.k, weights.n,
           name_of(weights.dtype), given.k, given.n, name_of(given.dtype));
  }
  if (weights.memory != memory) refuse("the weights lie in another kind of memory than the call");
}

}  // namespace

std::string_view name_of(tutti_dtype dtype) {
  static constexpr std::array<std::string_view, 17> names{
      "bool",     "int8",        "int16",       "int32",     "int64",     "uint8",
      "uint16",   "uint32",      "uint64",      "float16",   "float32",   "float64",
      "bfloat16", "float8_e4m3", "float8_e5m2", "complex64", "complex128"};
  return size_t(dtype) < names.size() ? names[dtype] : "";
}

tutti_options check_options(const tutti_options* given) {
  if (given == nullptr) return {.struct_size = sizeof(tutti_options)};
  const tutti_options options = read_struct(given, "options");
  if (!(options.timeout >= 0)) refuse("timeout is {}, but must be 0 or more", options.timeout);
  if (options.label != nullptr && strnlen(options.label, TUTTI_LABEL_MAX + 1) > TUTTI_LABEL_MAX) {
    refuse("label is longer than {} bytes", TUTTI_LABEL_MAX);
  }
  if (options.memory != TUTTI_MEMORY_HOST && options.memory != TUTTI_MEMORY_CUDA) {
    refuse("memory is {}, which is no tutti_memory", int(options.memory));
  }
  if (options.batch != nullptr || options.flags != 0 || options.scalar != nullptr) {
    throw Error(TUTTI_UNSUPPORTED, "a fused call takes neither a batch nor flags nor a scalar");
  }
  return options;
}

Matrix check_b(const tutti_matmul* matmul) {
  const tutti_matmul given = read_struct(matmul, "matmul");
  check_k_and_n(given);
  return b_of(given);
}

Problem check_problem(const tutti_matmul* matmul, const tutti_options* options, int rank,
                      int size) {
  const tutti_matmul given = read_struct(matmul, "matmul");
  check_k_and_n(given);
  check_length(given.m, "m");
  if (given.m * given.n > max_elements) refuse("the product is too large for any memory");
  check_type(given.out_dtype, "out_dtype");
  if (given.bias != nullptr) check_type(given.bias_dtype, "bias_dtype", TUTTI_INT32);
  if (unsigned(given.bias_place) > TUTTI_BIAS_BEFORE_SCALING) {
    refuse("bias_place is {}, which is no tutti_bias_place", int(given.bias_place));
  }
  if (unsigned(given.mode) > TUTTI_FUSED_DIRECT) {
    refuse("mode is {}, which is no tutti_fused_mode", int(given.mode));
  }
  if (given.dtype != TUTTI_INT8 && (given.row_scale != nullptr || given.column_scale != nullptr)) {
    throw Error(TUTTI_UNSUPPORTED, "scales apply only to a product of int8");
  }

  const auto [begin, end] = partition(given.m, size, rank);
  const bool after = given.bias_place == TUTTI_BIAS_AFTER_SUM;
  const Problem problem{
      .m = given.m,
      .k = given.k,
      .n = given.n,
      .a = check_matrix(given.a, given.m, given.k, given.lda, given.dtype, "a"),
      .b = given.weights == nullptr ? b_of(given) : Matrix{},
      .weights = given.weights,
      .out = check_lines<std::byte>(
          {static_cast<std::byte*>(given.out), end - begin, given.n, given.ldout, given.out_dtype},
          "out"),
      .bias_before = after ? nullptr : given.bias,
      .bias_after = after ? given.bias : nullptr,
      .bias_dtype = given.bias_dtype,
      .row_scale = given.row_scale,
      .column_scale = given.column_scale,
      .mode = given.mode,
      .tiles = given.tiles,
      .options = check_options(options)};
  if (given.weights != nullptr) check_weights(given, problem.options.memory);
  check_apart(problem.a, problem.out, "a");
  check_apart(problem.b, problem.out, "b");
  check_vector(given.bias, given.n, given.bias_dtype, problem.out, "bias");
  check_vector(given.row_scale, given.m, TUTTI_FLOAT32, problem.out, "row_scale");
  check_vector(given.column_scale, given.n, TUTTI_FLOAT32, problem.out, "column_scale");
  return problem;
}

}  // namespace tutti::fused
