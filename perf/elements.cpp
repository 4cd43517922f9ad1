// Test data and its scalar reference, which shares no code with the library's reductions.
#include "perf/elements.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <complex>
#include <cstring>

namespace tutti::perf {
namespace {

static_assert(std::endian::native == std::endian::little, "narrow values are stored by memcpy");

constexpr size_t period = 4093;
using Number = std::complex<double>;

uint64_t hash_index(uint64_t index, uint64_t stream) {
  uint64_t bits = (index + 1) * 0x9e3779b97f4a7c15 + stream * 0xd1b54a32d192ed03;
  for (int round = 0; round < 2; ++round) bits = (bits ^ (bits >> 31)) * 0xbf58476d1ce4e5b9;
  return bits ^ (bits >> 29);
}

// The random source of one rank's input for one element. Some reductions stay exact or informative
// only if few ranks give a value other than the identity. The ranks with the lowest `position` do,
// and the positions rotate from element to element.
struct InputSeed {
  uint64_t bits;
  int position;
  InputSeed(size_t index, int rank, int ranks)
      : bits(hash_index(index, rank + 1)), position((hash_index(index, 0) + rank) % ranks) {}
};

bool is_float(const Type& type) {
  return type.family == Family::real || type.family == Family::complex;
}

// Wraps to the type's width, and extends the sign of a signed type.
uint64_t wrap(const Type& type, uint64_t bits) {
  if (type.family == Family::boolean) return bits & 1;
  const int spare = 64 - 8 * type.bytes;
  bits <<= spare;
  return type.family == Family::signed_integer ? int64_t(bits) >> spare : bits >> spare;
}

// The operator that does the same to a single bit.
tutti_op as_bitwise(tutti_op op) {
  if (op == TUTTI_SUM || op == TUTTI_MAX) return TUTTI_BOR;
  return op == TUTTI_PROD || op == TUTTI_MIN ? TUTTI_BAND : op;
}

uint64_t integer_input(const Type& type, tutti_op op, const InputSeed& seed) {
  if (type.family == Family::boolean) op = as_bitwise(op);
  if (op == TUTTI_BAND && seed.position >= 2) return wrap(type, ~uint64_t(0));
  if (op == TUTTI_BOR && seed.position >= 2) return 0;
  return wrap(type, op == TUTTI_PROD ? seed.bits | 1 : seed.bits);
}

uint64_t integer_result(const Type& type, tutti_op op, size_t index, int ranks) {
  if (type.family == Family::boolean) op = as_bitwise(op);
  const bool is_signed = type.family == Family::signed_integer;
  if (op == TUTTI_AVG) {
    __int128_t sum = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      const uint64_t next = integer_input(type, op, InputSeed(index, rank, ranks));
      sum += is_signed ? __int128_t{int64_t(next)} : __int128_t{next};
    }
    return static_cast<uint64_t>(sum / ranks);
  }
  uint64_t result = integer_input(type, op, InputSeed(index, 0, ranks));
  for (int rank = 1; rank < ranks; ++rank) {
    const uint64_t next = integer_input(type, op, InputSeed(index, rank, ranks));
    const bool less = is_signed ? int64_t(next) < int64_t(result) : next < result;
    if (op == TUTTI_SUM) result += next;
    if (op == TUTTI_PROD) result *= next;
    if (op == (less ? TUTTI_MIN : TUTTI_MAX)) result = next;
    if (op == TUTTI_BAND) result &= next;
    if (op == TUTTI_BOR) result |= next;
    if (op == TUTTI_BXOR) result ^= next;
  }
  return wrap(type, result);
}

// Whole numbers, so small that no partial result is rounded.
Number float_input(const Type& type, tutti_op op, const InputSeed& seed, int ranks) {
  const auto up_to = [&](int largest) {
    const auto part = [&](uint32_t bits) {
      return (bits & 1 ? -1. : 1.) * (1 + bits / 2 % largest);
    };
    return Number(part(seed.bits), type.family == Family::complex ? part(seed.bits >> 32) : 0);
  };
  if (op == TUTTI_PROD) {
    // With one complex factor, neither part of the product is a zero, whose sign could vary.
    return seed.position == 0 ? up_to(3) : up_to(seed.position < 3 ? 2 : 1).real();
  }
  const int exact = 2 << std::min(type.fraction_bits, 20);
  if (op == TUTTI_MIN || op == TUTTI_MAX) return up_to(exact);
  const int addends = std::min(ranks, exact / 2);
  return seed.position < addends ? up_to(exact / addends) : 0;
}

Number float_result(const Type& type, tutti_op op, size_t index, int ranks) {
  Number result = float_input(type, op, InputSeed(index, 0, ranks), ranks);
  for (int rank = 1; rank < ranks; ++rank) {
    const Number next = float_input(type, op, InputSeed(index, rank, ranks), ranks);
    const bool less = std::pair(next.real(), next.imag()) < std::pair(result.real(), result.imag());
    if (op == TUTTI_SUM || op == TUTTI_AVG) result += next;
    if (op == TUTTI_PROD) result *= next;
    if (op == (less ? TUTTI_MIN : TUTTI_MAX)) result = next;
  }
  return op == TUTTI_AVG ? result / double(ranks) : result;
}

// The nearest value, ties to even, in a binary format of `bytes`; it must be within range.
uint64_t encode(double value, size_t bytes, int fraction_bits) {
  const uint64_t sign = uint64_t(std::signbit(value)) << (8 * bytes - 1);
  if (value == 0) return sign;
  const int least_exponent = 2 - (1 << (8 * bytes - 2 - fraction_bits));
  const int exponent = std::max(std::ilogb(value), least_exponent);
  // The significand's leading one carries into the exponent's field.
  const uint64_t significand = std::llrint(std::ldexp(std::abs(value), fraction_bits - exponent));
  return sign | ((uint64_t(exponent - least_exponent) << fraction_bits) + significand);
}

void store_bits(uint64_t bits, size_t bytes, std::byte* place) { std::memcpy(place, &bits, bytes); }

void store_float(const Type& type, Number value, std::byte* place) {
  const size_t bytes = type.family == Family::complex ? type.bytes / 2 : type.bytes;
  store_bits(encode(value.real(), bytes, type.fraction_bits), bytes, place);
  if (type.family == Family::complex) {
    store_bits(encode(value.imag(), bytes, type.fraction_bits), bytes, place + bytes);
  }
}

}  // namespace

std::span<const Type> all_types() {
  static constexpr auto types = std::to_array<Type>({
      {"bool", "", TUTTI_BOOL, 1, Family::boolean},
      {"int8", "", TUTTI_INT8, 1, Family::signed_integer},
      {"int16", "", TUTTI_INT16, 2, Family::signed_integer},
      {"int32", "", TUTTI_INT32, 4, Family::signed_integer},
      {"int64", "", TUTTI_INT64, 8, Family::signed_integer},
      {"uint8", "", TUTTI_UINT8, 1, Family::unsigned_integer},
      {"uint16", "", TUTTI_UINT16, 2, Family::unsigned_integer},
      {"uint32", "", TUTTI_UINT32, 4, Family::unsigned_integer},
      {"uint64", "", TUTTI_UINT64, 8, Family::unsigned_integer},
      {"float16", "half", TUTTI_FLOAT16, 2, Family::real, 10},
      {"float32", "float", TUTTI_FLOAT32, 4, Family::real, 23},
      {"float64", "double", TUTTI_FLOAT64, 8, Family::real, 52},
      {"bfloat16", "", TUTTI_BFLOAT16, 2, Family::real, 7},
      {"float8_e4m3", "f8e4m3", TUTTI_FLOAT8_E4M3, 1, Family::real, 3},
      {"float8_e5m2", "f8e5m2", TUTTI_FLOAT8_E5M2, 1, Family::real, 2},
      {"complex64", "", TUTTI_COMPLEX64, 8, Family::complex, 23},
      {"complex128", "", TUTTI_COMPLEX128, 16, Family::complex, 52},
  });
  return types;
}

std::span<const Operator> all_operators() {
  static constexpr auto operators = std::to_array<Operator>({
      {"sum", TUTTI_SUM},
      {"prod", TUTTI_PROD},
      {"min", TUTTI_MIN},
      {"max", TUTTI_MAX},
      {"avg", TUTTI_AVG},
      {"band", TUTTI_BAND},
      {"bor", TUTTI_BOR},
      {"bxor", TUTTI_BXOR},
  });
  return operators;
}

bool has_meaning(const Type& type, const Operator& op) {
  if (op.op == TUTTI_AVG) return type.family != Family::boolean;
  return !is_float(type) || (op.op != TUTTI_BAND && op.op != TUTTI_BOR && op.op != TUTTI_BXOR);
}

Pattern::Pattern(const Type& type) : element_bytes_(type.bytes), period_(period * type.bytes) {}

Pattern Pattern::arbitrary(const Type& type) {
  Pattern pattern(type);
  const uint64_t mask = type.family == Family::boolean ? 1 : 0xff;
  for (size_t i = 0; i < pattern.period_.size(); ++i) {
    pattern.period_[i] = std::byte(hash_index(i, 0) & mask);
  }
  return pattern;
}

Pattern Pattern::input(const Type& type, tutti_op op, int rank, int ranks) {
  Pattern pattern(type);
  for (size_t i = 0; i < period; ++i) {
    const InputSeed seed(i, rank, ranks);
    if (is_float(type)) {
      store_float(type, float_input(type, op, seed, ranks), pattern.element(i));
    } else {
      store_bits(integer_input(type, op, seed), type.bytes, pattern.element(i));
    }
  }
  return pattern;
}

Pattern Pattern::result(const Type& type, tutti_op op, int ranks) {
  Pattern pattern(type);
  for (size_t i = 0; i < period; ++i) {
    if (is_float(type)) {
      store_float(type, float_result(type, op, i, ranks), pattern.element(i));
    } else {
      store_bits(integer_result(type, op, i, ranks), type.bytes, pattern.element(i));
    }
  }
  return pattern;
}

template <typename Byte, typename Visit>
void Pattern::for_each_run(std::span<Byte> buffer, size_t first, Visit visit) const {
  for (size_t start = first % period * element_bytes_; !buffer.empty(); start = 0) {
    const size_t bytes = std::min(buffer.size(), period_.size() - start);
    visit(buffer.data(), &period_[start], bytes);
    buffer = buffer.subspan(bytes);
  }
}

void Pattern::fill(std::span<std::byte> buffer, size_t first) const {
  for_each_run(buffer, first, std::memcpy);
}

void Pattern::fill_with_wrong(std::span<std::byte> buffer, size_t first) const {
  Pattern wrong = *this;
  for (std::byte& byte : wrong.period_) byte = ~byte;
  wrong.fill(buffer, first);
}

size_t Pattern::count_wrong(std::span<const std::byte> buffer, size_t first) const {
  size_t wrong = 0;
  for_each_run(buffer, first, [&](const std::byte* found, const std::byte* right, size_t bytes) {
    if (std::memcmp(found, right, bytes) == 0) return;
    for (size_t at = 0; at < bytes; at += element_bytes_) {
      wrong += std::memcmp(found + at, right + at, element_bytes_) != 0;
    }
  });
  return wrong;
}

}  // namespace tutti::perf
