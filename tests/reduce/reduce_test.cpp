// Compares the reduction kernels of every instruction set that this CPU has with the scalar
// reference, and both with values worked out from the definitions.
#include "lib/reduce/reduce.hpp"

#include <algorithm>
#include <catch2/catch.hpp>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <random>

#include "lib/reduce/float_mode.hpp"
#include "lib/reduce/levels.hpp"
#include "lib/reduce/streaming.hpp"
#include "lib/reduce/types.hpp"
#include "tests/reduce/combine_checker.hpp"
#include "tests/support/reference.hpp"

namespace tutti::testing {
namespace {

constexpr std::array narrow_floats{TUTTI_FLOAT16, TUTTI_BFLOAT16, TUTTI_FLOAT8_E4M3,
                                   TUTTI_FLOAT8_E5M2};

template <class T>
Bytes bytes_of(const std::vector<T>& values) {
  const auto bytes = std::as_bytes(std::span(values));
  return {bytes.begin(), bytes.end()};
}

std::vector<std::pair<tutti_dtype, tutti_op>> pairs(bool meaningful = true) {
  std::vector<std::pair<tutti_dtype, tutti_op>> found;
  for (size_t i = 0; i < types.size() * op_names.size(); ++i) {
    const auto dtype = static_cast<tutti_dtype>(i / op_names.size());
    const auto op = static_cast<tutti_op>(i % op_names.size());
    if (has_meaning(dtype, op) == meaningful) found.emplace_back(dtype, op);
  }
  return found;
}

// Reduces inputs that are not partial results, and returns the final result.
Bytes combine(const VectorLevel& level, tutti_dtype dtype, tutti_op op,
              const std::vector<Bytes>& inputs, int ranks) {
  std::vector<Term> terms(inputs.size());
  for (size_t i = 0; i < terms.size(); ++i) terms[i] = {inputs[i].data(), false};
  Bytes out(inputs[0].size());
  level.find_reduction(dtype, op, true)
      .combine(out.data(), terms, out.size() / element_size(dtype), ranks);
  return out;
}

void expect(tutti_dtype dtype, tutti_op op, const std::vector<Bytes>& inputs,
            const Bytes& expected) {
  for (const VectorLevel& level : vector_levels()) {
    CAPTURE(level.name, types[dtype].name, op_names[op]);
    CHECK(same_values(dtype, combine(level, dtype, op, inputs, inputs.size()), expected));
  }
}

// Checks both the kernels and the reference against a known result. `values` has one element for
// each rank.
void expect_known(tutti_dtype dtype, tutti_op op, const Values& values, const Values& result) {
  CAPTURE(values, result);
  std::vector<Bytes> inputs;
  for (size_t at = 0; at < values.size(); at += parts(dtype)) {
    inputs.push_back(encode(dtype, std::span(values).subspan(at, parts(dtype))));
  }
  const Bytes reference = reduce(dtype, op, inputs);
  CHECK(same_values(TUTTI_FLOAT64, bytes_of(decode(dtype, reference)), bytes_of(result)));
  expect(dtype, op, inputs, reference);
}

Bytes every_code(tutti_dtype dtype) {
  const size_t size = element_size(dtype);
  Bytes bytes(size << (8 * size));
  for (size_t i = 0; i < bytes.size(); ++i)
    bytes[i] = static_cast<std::byte>(i / size >> (i % size * 8));
  return bytes;
}

}  // namespace

TEST_CASE("only the defined pairs of type and operator can be reduced") {
  for (const auto& [dtype, op] : pairs()) CHECK(can_reduce(dtype, op));
  for (const auto& [dtype, op] : pairs(false)) CHECK_FALSE(can_reduce(dtype, op));
}

TEST_CASE("the library uses the best vector level") {
  CHECK(vector_levels().back().name == "baseline");
  CHECK(find_reduction(TUTTI_FLOAT32, TUTTI_SUM, false).combine ==
        vector_levels().front().find_reduction(TUTTI_FLOAT32, TUTTI_SUM, false).combine);
  float x = 3;
  auto* bytes = reinterpret_cast<std::byte*>(&x);
  scale(bytes, bytes, 1, TUTTI_FLOAT32, 0.5);
  CHECK(x == 1.5);
}

TEST_CASE("every short count matches the reference") {
  CombineChecker checker;
  for (const auto& [dtype, op] : pairs()) {
    for (size_t count = 1; count <= 70; ++count) {
      checker.check(dtype, op, 2, count);
      checker.check(dtype, op, 3 + checker.below(7), count);
    }
  }
}

TEST_CASE("long terms and many terms match the reference") {
  CombineChecker checker;
  for (const auto& [dtype, op] : pairs()) {
    for (const size_t terms : {2, 2, 2, 5, 8, 11})
      checker.check(dtype, op, terms, 2049 + checker.below(256));
    for (const size_t terms : {9, 16, 17, 64, 65, 100, 513})
      checker.check(dtype, op, terms, 1 + checker.below(40));
  }
  for (const tutti_dtype dtype : {TUTTI_FLOAT32, TUTTI_BFLOAT16, TUTTI_INT8}) {
    checker.check(dtype, TUTTI_AVG, 33000, 3);
    checker.check(dtype, TUTTI_SUM, 77, 2100);
  }
}

TEST_CASE("streamed results match the reference at any alignment") {
  CombineChecker checker;
  const GuardedMemory guarded;
  for (unsigned round = 0; round < 200; ++round) {
    const tutti_dtype dtype =
        std::array{TUTTI_INT8, TUTTI_BFLOAT16, TUTTI_FLOAT32, TUTTI_COMPLEX128}[round % 4];
    const size_t count = checker.below(size_t{2} << checker.below(11));
    const std::array inputs{checker.elements(dtype, count, 2), checker.elements(dtype, count, 2)};
    std::array<Term, 2> terms{{{inputs[0].data(), false}, {inputs[1].data(), false}}};
    const size_t size = inputs[0].size();
    std::byte* out = guarded.place(Bytes(size), round);
    stream_copy(out, inputs[0].data(), size);
    CHECK(std::equal(out, out + size, inputs[0].begin()));
    stream_combination(find_reduction(dtype, TUTTI_SUM, false), element_size(dtype), out, terms,
                       count, 2);
    CHECK(same_values(dtype, {out, size}, reduce(dtype, TUTTI_SUM, inputs)));
  }
}

TEST_CASE("a count of zero accepts null pointers") {
  const std::vector<Term> terms(9, Term{nullptr, false});
  for (const VectorLevel& level : vector_levels()) {
    for (const auto& [dtype, op] : pairs()) {
      const Reduction reduction = level.find_reduction(dtype, op, true);
      for (const size_t n : {2, 3, 9})
        CHECK_NOTHROW(reduction.combine(nullptr, {terms.data(), n}, 0, n));
      if (is_floating(dtype)) CHECK_NOTHROW(level.scale(nullptr, nullptr, 0, dtype, 2));
    }
  }
}

TEST_CASE("integers and bools give known values") {
  expect_known(TUTTI_INT8, TUTTI_SUM, {127, 1}, {-128});
  expect_known(TUTTI_UINT16, TUTTI_PROD, {65535, 65535}, {1});
  expect_known(TUTTI_UINT32, TUTTI_MIN, {0x1p31, 1}, {1});
  expect_known(TUTTI_INT64, TUTTI_AVG, {-4, -3}, {-3});
  expect_known(TUTTI_UINT64, TUTTI_AVG, {0x1p63, 0}, {0x1p62});
  expect_known(TUTTI_INT8, TUTTI_AVG, {100, 100}, {100});
  expect_known(TUTTI_UINT8, TUTTI_AVG, Values(257, 255), {255});
  expect_known(TUTTI_INT64, TUTTI_AVG, Values(3, -0x1p63), {-0x1p63});
  expect_known(TUTTI_UINT64, TUTTI_AVG, Values(3, 0x3p62), {0x3p62});
  expect_known(TUTTI_INT16, TUTTI_BXOR, {-1, 5, 3}, {-7});
  expect_known(TUTTI_BOOL, TUTTI_BXOR, {1, 1, 0, 1}, {1});
  expect(TUTTI_BOOL, TUTTI_BAND, {{std::byte{2}}, {std::byte{128}}}, {std::byte{1}});
}

TEST_CASE("floats give known values") {
  expect_known(TUTTI_FLOAT32, TUTTI_SUM, {0x1p24, 1, 1, 1}, {0x1p24 + 2});
  expect_known(TUTTI_FLOAT32, TUTTI_SUM, {0x1p24, 0, 0, 0, 1, 1}, {0x1p24 + 2});
  expect_known(TUTTI_FLOAT32, TUTTI_SUM, {0x1p-149, 0x1p-149}, {0x1p-148});
  expect_known(TUTTI_BFLOAT16, TUTTI_SUM, {256, 1, 1, 1, 1, 1, 1, 1}, {264});
  expect_known(TUTTI_FLOAT16, TUTTI_SUM, {65504, 16}, {INFINITY});
  expect_known(TUTTI_FLOAT16, TUTTI_AVG, Values(9, 60000), {60000});
  expect_known(TUTTI_FLOAT8_E4M3, TUTTI_SUM, {448, 448}, {448});
  expect_known(TUTTI_FLOAT8_E4M3, TUTTI_PROD, {0x3p-9, 0.5}, {0x1p-8});
  expect_known(TUTTI_FLOAT8_E5M2, TUTTI_PROD, {-1024, 1024}, {-57344});
  expect_known(TUTTI_FLOAT64, TUTTI_MIN, {0, -0.0}, {-0.0});
  expect_known(TUTTI_FLOAT64, TUTTI_MAX, {-0.0, 0}, {0});
  expect_known(TUTTI_FLOAT16, TUTTI_MIN, {-INFINITY, NAN, 1}, {NAN});
  expect_known(TUTTI_COMPLEX64, TUTTI_MAX, {1, 9, 2, 3, 2, 4}, {2, 4});
  expect_known(TUTTI_COMPLEX128, TUTTI_MIN, {1, 1, 5, NAN}, {5, NAN});
  expect_known(TUTTI_COMPLEX128, TUTTI_PROD, {1, 2, 3, 4}, {-5, 10});
  // A fused multiply and add would leave 2^-26 in the real part.
  expect_known(TUTTI_COMPLEX64, TUTTI_PROD, Values(4, 1 + 0x1p-13), {0, 2 + 0x1p-11});
}

TEST_CASE("integer means are exact for any number of ranks") {
  for (const VectorLevel& level : vector_levels()) {
    for (const int64_t ranks : {3, 7, 255, 641, 65535, 65537, (1 << 24) + 1, INT32_MAX}) {
      for (const tutti_dtype dtype : {TUTTI_INT16, TUTTI_UINT16, TUTTI_INT32, TUTTI_UINT32}) {
        Values sums;
        for (const int64_t near :
             {INT16_MAX + 0L, UINT16_MAX + 0L, INT32_MAX + 0L, UINT32_MAX + 0L}) {
          for (const int64_t miss : {-1, 0, 1}) sums.push_back(near - near % ranks + miss);
        }
        const Bytes input = encode(dtype, sums);
        Values means = decode(dtype, input);
        for (double& x : means) x = std::div(static_cast<int64_t>(x), ranks).quot;
        CAPTURE(level.name, ranks, dtype);
        CHECK(decode(dtype, combine(level, dtype, TUTTI_AVG, {input, Bytes(input.size())},
                                    ranks)) == means);
      }
    }
  }
}

TEST_CASE("a mean of extreme integers is exact for the most ranks that a job may have") {
  constexpr int ranks = (1 << 20) - 1;
  for (const auto& [dtype, op] : pairs()) {
    if (is_floating(dtype) || op != TUTTI_AVG) continue;
    // The inputs are the type's maximum and minimum. One rank's are 1 nearer to the middle of the
    // range.
    const size_t size = element_size(dtype);
    const bool is_signed = types[dtype].name.starts_with("int");
    const uint64_t least = is_signed ? uint64_t{1} << (8 * size - 1) : 0;
    const auto pack = [&](uint64_t first, uint64_t second) {
      Bytes bytes(2 * size);
      std::memcpy(bytes.data(), &first, size);
      std::memcpy(&bytes[size], &second, size);
      return bytes;
    };
    const Bytes ends = pack(least - 1, least);
    const Bytes nearer = pack(least - 2, least + 1);
    for (const VectorLevel& level : vector_levels()) {
      const Reduction mean = level.find_reduction(dtype, op, false);
      // Each step takes a sum of n inputs to one of 2n + 1.
      Bytes sum(2 * mean.partial_size);
      Bytes out(2 * size);
      Term half{ends.data(), false};
      for (int terms = 3; terms < ranks; terms = 2 * terms + 1, half = {sum.data(), true}) {
        mean.combine(sum.data(), std::array{half, half, Term{ends.data(), false}}, 2, 0);
      }
      mean.combine(out.data(), std::array{half, half, Term{nearer.data(), false}}, 2, ranks);
      CAPTURE(level.name, types[dtype].name);
      CHECK(out == pack(least - 2, is_signed ? least + 1 : 0));
    }
  }
}

TEST_CASE("every bit pattern of a narrow float matches the reference under every operator") {
  std::mt19937 random(31);
  for (const tutti_dtype dtype : narrow_floats) {
    std::vector<Bytes> inputs(2, every_code(dtype));
    if (element_size(dtype) == 1) {
      inputs.assign(2, Bytes(1 << 16));
      for (size_t i = 0; i < 1 << 16; ++i) {
        inputs[0][i] = static_cast<std::byte>(i);
        inputs[1][i] = static_cast<std::byte>(i >> 8);
      }
    } else {
      std::ranges::shuffle(inputs[1], random);
    }
    for (const tutti_op op : {TUTTI_SUM, TUTTI_PROD, TUTTI_MIN, TUTTI_MAX, TUTTI_AVG}) {
      expect(dtype, op, inputs, reduce(dtype, op, inputs));
    }
  }
}

TEST_CASE("narrow floats widen exactly and round to nearest even") {
  // Every float32 that is a narrow value or a tie between two, with its neighbours.
  std::vector<uint32_t> bits;
  for (uint32_t i = 0; i < 1 << 20; ++i) {
    const uint32_t exponent = i >> 11 & 0xff;
    const bool in_float16_range = exponent >= 100 && exponent < 145;
    if (in_float16_range || i % 8 == 0)
      bits.insert(bits.end(), {(i << 12) - 1, i << 12, (i << 12) + 1});
  }
  const Bytes floats = bytes_of(bits);
  const Bytes zeros = bytes_of(std::vector(bits.size(), -0.0F));
  for (const tutti_dtype dtype : narrow_floats) {
    const Bytes codes = every_code(dtype);
    const Bytes widened = convert(dtype, TUTTI_FLOAT32, codes);
    const Bytes rounded = convert(TUTTI_FLOAT32, dtype, floats);
    for (const VectorLevel& level : vector_levels()) {
      CAPTURE(level.name, types[dtype].name);
      const Reduction sum = level.find_reduction(dtype, TUTTI_SUM, true);
      Bytes out(widened.size());
      sum.combine(out.data(), std::array<Term, 2>{{{codes.data(), false}, {zeros.data(), true}}},
                  out.size() / sizeof(float), 0);
      CHECK(same_values(TUTTI_FLOAT32, out, widened));
      out.resize(rounded.size());
      sum.combine(out.data(), std::array<Term, 2>{{{floats.data(), true}, {zeros.data(), true}}},
                  bits.size(), 2);
      CHECK(same_values(dtype, out, rounded));
    }
  }
}

TEST_CASE("a factor multiplies every float") {
  CombineChecker checker;
  const GuardedMemory from;
  const GuardedMemory to;
  for (const auto& [dtype, op] : pairs()) {
    if (!is_floating(dtype) || op != TUTTI_SUM) continue;
    for (size_t count = 1; count <= 70; ++count) {
      const double factor = std::array{0.1, -3.0, 1e-40, 1e300}[checker.below(4)];
      const Bytes input = checker.elements(dtype, count, 2);
      const bool doubles = dtype == TUTTI_FLOAT64 || dtype == TUTTI_COMPLEX128;
      Values products = decode(dtype, input);
      for (double& x : products)
        x = doubles ? x * factor : static_cast<float>(x) * static_cast<float>(factor);
      for (const VectorLevel& level : vector_levels()) {
        CAPTURE(level.name, types[dtype].name, count, factor);
        std::byte* in = from.place(input, checker.below(192));
        std::byte* out = checker.below(2) ? in : to.place(Bytes(input.size()), checker.below(192));
        level.scale(out, in, count, dtype, factor);
        CHECK(same_values(dtype, {out, input.size()}, encode(dtype, products)));
      }
    }
  }
}

TEST_CASE("the thread's floating-point mode neither matters nor changes") {
#if defined(__x86_64__)
  constexpr FloatMode flush_denormals = 0x8040;  // FTZ and DAZ
#else
  constexpr FloatMode flush_denormals = 0x7080000;  // FZ and FZ16, with DN and AHP
#endif
  const std::array<void (*)(), 5> changes{[] { std::fesetround(FE_UPWARD); },
                                          [] { std::fesetround(FE_DOWNWARD); },
                                          [] { std::fesetround(FE_TOWARDZERO); },
                                          [] { set_float_mode(float_mode() | flush_denormals); },
                                          [] { feenableexcept(FE_ALL_EXCEPT); }};
  CombineChecker checker;
  for (const auto& [dtype, op] : pairs()) {
    for (const size_t terms : {2, 3, 9}) {
      std::vector<Bytes> inputs(terms);
      for (Bytes& input : inputs) {
        input = checker.elements(dtype, 67, 1);
        const Bytes plain = checker.elements(dtype, 32, 100);
        const Bytes tiny = encode(dtype, Values{0x1p-130, 0x1p-1050});
        input.insert(input.end(), plain.begin(), plain.end());
        input.insert(input.end(), tiny.begin(), tiny.end());
      }
      const Bytes expected = reduce(dtype, op, inputs);
      const size_t count = expected.size() / element_size(dtype);
      for (const VectorLevel& level : vector_levels()) {
        const auto scaled = [&, type = dtype] {
          Bytes out = inputs[0];
          if (is_floating(type)) level.scale(out.data(), out.data(), count, type, 0.7);
          return out;
        };
        for (const auto& change : changes) {
          std::feclearexcept(FE_ALL_EXCEPT);
          change();
          const FloatMode before = float_mode();
          const Bytes result = combine(level, dtype, op, inputs, terms);
          const Bytes product = scaled();
          const FloatMode after = float_mode();
          std::fesetenv(FE_DFL_ENV);
          CAPTURE(level.name, types[dtype].name, op_names[op], terms, before);
          CHECK((same_values(dtype, result, expected) && product == scaled() && after == before));
        }
      }
    }
  }
}

}  // namespace tutti::testing
