// The scalar reference. Narrow floats are converted by arithmetic on their definition, where the
// library moves bits, so that the two are unlikely to share a mistake.
#include "tests/support/reference.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <stdexcept>

namespace tutti::testing {
namespace {

template <class T>
T read(std::span<const std::byte> bytes, size_t index) {
  T value;
  std::memcpy(&value, bytes.data() + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void write(Bytes& bytes, size_t index, T value) {
  std::memcpy(bytes.data() + index * sizeof(T), &value, sizeof(T));
}

// A float of 8 or 16 bits.
struct Format {
  int exponent_bits;
  int fraction_bits;
  bool has_infinity;
  bool saturates;

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  unsigned sign() const { return 1U << (exponent_bits + fraction_bits); }
  unsigned nan() const { return sign() - 1; }
  unsigned largest() const { return (has_infinity ? sign() - (1U << fraction_bits) : nan()) - 1; }

  double value(unsigned code) const {
    const unsigned magnitude = code & ~sign();
    const int exponent = magnitude >> fraction_bits;
    const int fraction = magnitude % (1U << fraction_bits);
    const int significand = exponent == 0 ? fraction : fraction + (1 << fraction_bits);
    double result = std::ldexp(significand, std::max(exponent, 1) - bias() - fraction_bits);
    if (magnitude > largest()) result = has_infinity && fraction == 0 ? INFINITY : NAN;
    return code & sign() ? -result : result;
  }

  unsigned code(double x) const {
    if (std::isnan(x)) return nan();
    const double size = std::min(std::abs(x), 1e100);  // Keeps infinity out of the arithmetic.
    const int exponent = std::max(std::ilogb(size), 1 - bias());
    const auto steps =
        static_cast<unsigned>(std::nearbyint(std::ldexp(size, fraction_bits - exponent)));
    const unsigned magnitude = ((exponent + bias() - 1) << fraction_bits) + steps;
    return std::min(magnitude, saturates ? largest() : largest() + 1) |
           (std::signbit(x) ? sign() : 0);
  }
};

Format format_of(tutti_dtype dtype) {
  if (dtype == TUTTI_FLOAT16) return {5, 10, true, false};
  if (dtype == TUTTI_BFLOAT16) return {8, 7, true, false};
  if (dtype == TUTTI_FLOAT8_E4M3) return {4, 3, false, true};
  return {5, 2, true, true};
}

bool is_signed(tutti_dtype dtype) {
  return dtype == TUTTI_INT8 || dtype == TUTTI_INT16 || dtype == TUTTI_INT32 ||
         dtype == TUTTI_INT64;
}

// The size of one number: a complex element has two.
size_t part_size(tutti_dtype dtype) { return element_size(dtype) / (is_complex(dtype) ? 2 : 1); }

uint64_t read_bits(std::span<const std::byte> bytes, size_t index, size_t size) {
  if (size == 1) return read<uint8_t>(bytes, index);
  if (size == 2) return read<uint16_t>(bytes, index);
  if (size == 4) return read<uint32_t>(bytes, index);
  return read<uint64_t>(bytes, index);
}

void write_bits(Bytes& bytes, size_t index, size_t size, uint64_t bits) {
  if (size == 1) write<uint8_t>(bytes, index, bits);
  if (size == 2) write<uint16_t>(bytes, index, bits);
  if (size == 4) write<uint32_t>(bytes, index, bits);
  if (size == 8) write<uint64_t>(bytes, index, bits);
}

int64_t as_signed(uint64_t bits, size_t size) {
  const size_t unused = 64 - 8 * size;
  return static_cast<int64_t>(bits << unused) >> unused;
}

Bytes reduce_bools(tutti_op op, std::span<const Bytes> inputs) {
  Bytes result(inputs[0].size());
  for (size_t i = 0; i < result.size(); ++i) {
    size_t trues = 0;
    for (const Bytes& input : inputs) trues += input[i] != std::byte{0};
    bool value = trues > 0;
    if (op == TUTTI_PROD || op == TUTTI_MIN || op == TUTTI_BAND) value = trues == inputs.size();
    if (op == TUTTI_BXOR) value = trues % 2 == 1;
    result[i] = std::byte{value};
  }
  return result;
}

Bytes reduce_integers(tutti_dtype dtype, tutti_op op, std::span<const Bytes> inputs) {
  const size_t size = element_size(dtype);
  const bool sign = is_signed(dtype);
  const auto less = [&](uint64_t a, uint64_t b) {
    return sign ? as_signed(a, size) < as_signed(b, size) : a < b;
  };
  Bytes result(inputs[0].size());
  for (size_t i = 0; i < result.size() / size; ++i) {
    uint64_t total = read_bits(inputs[0], i, size);
    for (const Bytes& input : inputs.subspan(1)) {
      const uint64_t x = read_bits(input, i, size);
      if (op == TUTTI_SUM) total += x;
      if (op == TUTTI_PROD) total *= x;
      if (op == TUTTI_MIN) total = std::min(total, x, less);
      if (op == TUTTI_MAX) total = std::max(total, x, less);
      if (op == TUTTI_BAND) total &= x;
      if (op == TUTTI_BOR) total |= x;
      if (op == TUTTI_BXOR) total ^= x;
    }
    if (op == TUTTI_AVG) {
      __int128_t sum = 0;
      for (const Bytes& input : inputs) {
        const uint64_t x = read_bits(input, i, size);
        sum += sign ? __int128_t{as_signed(x, size)} : __int128_t{x};
      }
      total = static_cast<uint64_t>(sum / std::ssize(inputs));
    }
    write_bits(result, i, size, total);
  }
  return result;
}

// Reduces ranks a to b - 1 in the order that reproducible=1 promises, which the manual calls S(a,
// b). x(rank) is an input, and `join` is the operator.
template <class Input, class Join>
auto in_order(size_t a, size_t b, const Input& x, const Join& join) -> decltype(x(a)) {
  if (b - a == 1) return x(a);
  size_t h = 1;
  while (2 * h < b - a) h *= 2;
  return join(in_order(a, a + h, x, join), in_order(a + h, b, x, join));
}

// Sums, means and products, computed in Real.
template <class Real>
Bytes reduce_floats(tutti_dtype dtype, tutti_op op, std::span<const Bytes> inputs) {
  const auto input = [&](size_t rank) { return decode(dtype, inputs[rank]); };
  const bool complex = is_complex(dtype);
  const auto join = [&](std::vector<double> a, const std::vector<double>& b) {
    if (op != TUTTI_PROD) {
      for (size_t i = 0; i < a.size(); ++i) a[i] = Real(a[i]) + Real(b[i]);
    } else if (!complex) {
      for (size_t i = 0; i < a.size(); ++i) a[i] = Real(a[i]) * Real(b[i]);
    } else {
      for (size_t i = 0; i < a.size(); i += 2) {
        // Volatile, because some compilers fuse this pattern even when told not to.
        const volatile Real rr = Real(a[i]) * Real(b[i]);
        const volatile Real ii = Real(a[i + 1]) * Real(b[i + 1]);
        const volatile Real ri = Real(a[i]) * Real(b[i + 1]);
        const volatile Real ir = Real(a[i + 1]) * Real(b[i]);
        a[i] = rr - ii;
        a[i + 1] = ri + ir;
      }
    }
    return a;
  };
  std::vector<double> result = in_order(0, inputs.size(), input, join);
  if (op == TUTTI_AVG) {
    for (double& x : result) x = Real(x) / Real(inputs.size());
  }
  return encode(dtype, result);
}

bool below(double a, double b) { return a < b || (a == b && std::signbit(a) && !std::signbit(b)); }

// The minimum or maximum is one of the inputs: the first NaN, if there is any.
Bytes choose_floats(tutti_dtype dtype, tutti_op op, std::span<const Bytes> inputs) {
  const size_t size = element_size(dtype);
  const size_t parts = is_complex(dtype) ? 2 : 1;
  const auto has_nan = [&](const double* x) {
    return std::isnan(x[0]) || std::isnan(x[parts - 1]);
  };
  const auto less = [&](const double* a, const double* b) {
    return std::lexicographical_compare(a, a + parts, b, b + parts, below);
  };
  Bytes result = inputs[0];
  std::vector<double> chosen = decode(dtype, result);
  for (const Bytes& input : inputs.subspan(1)) {
    const std::vector<double> values = decode(dtype, input);
    for (size_t i = 0; i < result.size() / size; ++i) {
      double* best = &chosen[i * parts];
      const double* x = &values[i * parts];
      if (has_nan(best)) continue;
      if (has_nan(x) || (op == TUTTI_MIN ? less(x, best) : less(best, x))) {
        std::copy_n(x, parts, best);
        std::copy_n(&input[i * size], size, &result[i * size]);
      }
    }
  }
  return result;
}

}  // namespace

size_t element_size(tutti_dtype dtype) {
  switch (dtype) {
    case TUTTI_BOOL:
    case TUTTI_INT8:
    case TUTTI_UINT8:
    case TUTTI_FLOAT8_E4M3:
    case TUTTI_FLOAT8_E5M2:
      return 1;
    case TUTTI_INT16:
    case TUTTI_UINT16:
    case TUTTI_FLOAT16:
    case TUTTI_BFLOAT16:
      return 2;
    case TUTTI_INT32:
    case TUTTI_UINT32:
    case TUTTI_FLOAT32:
      return 4;
    case TUTTI_INT64:
    case TUTTI_UINT64:
    case TUTTI_FLOAT64:
    case TUTTI_COMPLEX64:
      return 8;
    case TUTTI_COMPLEX128:
      return 16;
    default:
      throw std::invalid_argument("unknown element type");
  }
}

bool is_floating(tutti_dtype dtype) {
  return dtype == TUTTI_FLOAT16 || dtype == TUTTI_FLOAT32 || dtype == TUTTI_FLOAT64 ||
         dtype == TUTTI_BFLOAT16 || dtype == TUTTI_FLOAT8_E4M3 || dtype == TUTTI_FLOAT8_E5M2 ||
         is_complex(dtype);
}

bool is_complex(tutti_dtype dtype) { return dtype == TUTTI_COMPLEX64 || dtype == TUTTI_COMPLEX128; }

bool has_meaning(tutti_dtype dtype, tutti_op op) {
  if (op == TUTTI_BAND || op == TUTTI_BOR || op == TUTTI_BXOR) return !is_floating(dtype);
  return op != TUTTI_AVG || dtype != TUTTI_BOOL;
}

Bytes encode(tutti_dtype dtype, std::span<const double> values) {
  const size_t size = part_size(dtype);
  const bool floating = is_floating(dtype);
  Bytes bytes(values.size() * size);
  for (size_t i = 0; i < values.size(); ++i) {
    const double x = values[i];
    if (dtype == TUTTI_BOOL) {
      write<uint8_t>(bytes, i, x != 0);
    } else if (!floating) {
      const auto magnitude = static_cast<uint64_t>(std::nearbyint(std::abs(x)));
      write_bits(bytes, i, size, x < 0 ? -magnitude : magnitude);
    } else if (size == 8) {
      write(bytes, i, x);
    } else if (size == 4) {
      write(bytes, i, static_cast<float>(x));
    } else {
      write_bits(bytes, i, size, format_of(dtype).code(x));
    }
  }
  return bytes;
}

std::vector<double> decode(tutti_dtype dtype, std::span<const std::byte> bytes) {
  const size_t size = part_size(dtype);
  const bool floating = is_floating(dtype);
  std::vector<double> values(bytes.size() / size);
  for (size_t i = 0; i < values.size(); ++i) {
    if (dtype == TUTTI_BOOL) {
      values[i] = bytes[i] != std::byte{0};
    } else if (is_signed(dtype)) {
      values[i] = as_signed(read_bits(bytes, i, size), size);
    } else if (!floating) {
      values[i] = read_bits(bytes, i, size);
    } else if (size == 8) {
      values[i] = read<double>(bytes, i);
    } else if (size == 4) {
      values[i] = read<float>(bytes, i);
    } else {
      values[i] = format_of(dtype).value(read_bits(bytes, i, size));
    }
  }
  return values;
}

Bytes reduce(tutti_dtype dtype, tutti_op op, std::span<const Bytes> inputs) {
  if (!has_meaning(dtype, op)) throw std::invalid_argument("the reduction has no meaning");
  if (inputs.size() == 1) return inputs[0];
  if (dtype == TUTTI_BOOL) return reduce_bools(op, inputs);
  if (!is_floating(dtype)) return reduce_integers(dtype, op, inputs);
  if (op == TUTTI_MIN || op == TUTTI_MAX) return choose_floats(dtype, op, inputs);
  if (part_size(dtype) == 8) return reduce_floats<double>(dtype, op, inputs);
  return reduce_floats<float>(dtype, op, inputs);
}

bool same_values(tutti_dtype dtype, std::span<const std::byte> a, std::span<const std::byte> b) {
  if (a.size() != b.size()) return false;
  if (a.empty() || std::memcmp(a.data(), b.data(), a.size()) == 0) return true;
  if (!is_floating(dtype)) return false;
  return std::ranges::equal(decode(dtype, a), decode(dtype, b), [](double x, double y) {
    return (std::isnan(x) && std::isnan(y)) || (x == y && std::signbit(x) == std::signbit(y));
  });
}

}  // namespace tutti::testing
