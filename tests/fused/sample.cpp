#include "tests/fused/sample.hpp"

#include <cmath>
#include <cstring>

namespace tutti::testing {
namespace {

using Values = std::vector<double>;

// A NaN in every float type, so that reading between the rows spoils a result.
constexpr std::byte filler{0xff};

Values draw(size_t count, std::mt19937_64& random, auto distribution) {
  Values values(count);
  for (double& value : values) value = distribution(random);
  return values;
}

void round_to(tutti_dtype dtype, Values& values) { values = decode(dtype, encode(dtype, values)); }

double at_or(const Values& values, size_t index, double otherwise) {
  return values.empty() ? otherwise : values[index];
}

// The last row has no padding.
Bytes lay_out(const Values& values, size_t rows, size_t columns, tutti_dtype dtype,
              size_t padding) {
  if (values.empty()) return {};
  const size_t each = element_size(dtype);
  const Bytes dense = encode(dtype, values);
  Bytes bytes((rows * (columns + padding) - padding) * each, filler);
  for (size_t row = 0; row < rows; ++row) {
    std::memcpy(&bytes[row * (columns + padding) * each], &dense[row * columns * each],
                columns * each);
  }
  return bytes;
}

Values transpose(const Values& values, size_t rows, size_t columns) {
  Values result(values.size());
  for (size_t i = 0; i < values.size(); ++i) result[i % columns * rows + i / columns] = values[i];
  return result;
}

}  // namespace

Sample::Sample(const CallSpec& of, int ranks, uint64_t seed) : spec(of) {
  std::mt19937_64 random(seed);
  const auto elements = [&](size_t count, tutti_dtype dtype) {
    if (is_floating(dtype)) return draw(count, random, std::uniform_real_distribution(-1.0, 1.0));
    return draw(count, random, std::uniform_int_distribution(-of.int8_limit, of.int8_limit - 1));
  };
  for (int rank = 0; rank < ranks; ++rank) {
    const size_t k = spec.k + rank * spec.k_step;
    inputs.push_back({k, elements(spec.m * k, spec.dtype), elements(k * spec.n, spec.dtype),
                      spec.bias ? elements(spec.n, *spec.bias) : Values(),
                      draw(spec.row_scale ? spec.m : 0, random, std::normal_distribution()),
                      draw(spec.column_scale ? spec.n : 0, random, std::normal_distribution())});
    if (spec.bias_place == TUTTI_BIAS_AFTER_SUM) inputs.back().bias = inputs.front().bias;
  }
  solve();
}

void Sample::solve() {
  const size_t n = spec.n;
  const bool is_before = spec.bias_place == TUTTI_BIAS_BEFORE_SCALING;
  const double epsilon = std::ldexp(1, -24);
  expected.assign(spec.m * n, 0);
  tolerance = expected;
  for (Inputs& in : inputs) {
    for (Values* values : {&in.a, &in.b}) round_to(spec.dtype, *values);
    for (Values* values : {&in.row_scale, &in.column_scale}) round_to(TUTTI_FLOAT32, *values);
    if (spec.bias) round_to(*spec.bias, in.bias);
    for (size_t row = 0; row < spec.m; ++row) {
      Values sums(n), sizes(n);
      for (size_t inner = 0; inner < in.k; ++inner) {
        for (size_t column = 0; column < n; ++column) {
          const double term = in.a[row * in.k + inner] * in.b[inner * n + column];
          sums[column] += term;
          sizes[column] += std::abs(term);
        }
      }
      for (size_t column = 0; column < n; ++column) {
        const double share = (sums[column] + (is_before ? at_or(in.bias, column, 0) : 0)) *
                             at_or(in.column_scale, column, 1) * at_or(in.row_scale, row, 1);
        expected[row * n + column] += share;
        tolerance[row * n + column] +=
            epsilon * ((inputs.size() + 4) * std::abs(share) +
                       (spec.dtype == TUTTI_INT8 ? 0 : in.k * sizes[column]));
      }
    }
  }
  const int digits = spec.out_dtype == TUTTI_FLOAT32   ? 24
                     : spec.out_dtype == TUTTI_FLOAT16 ? 11
                                                       : 8;
  for (size_t index = 0; index < expected.size(); ++index) {
    if (!is_before) expected[index] += at_or(inputs.front().bias, index % n, 0);
    const double largest = std::abs(expected[index]) + tolerance[index];
    tolerance[index] += std::ldexp(largest, -digits) + epsilon * (1 + largest);
  }
}

CallSpec random_spec(Dice& dice) {
  const std::vector<size_t> lengths{0, 1, 1, 2, 3, 7, 13, 16, 31, 64, 67, 101};
  const std::vector floats{TUTTI_FLOAT32, TUTTI_FLOAT16, TUTTI_BFLOAT16};
  CallSpec spec{dice.pick(lengths), dice.pick(lengths), dice.pick(lengths)};
  spec.dtype = dice.one_in(3) ? TUTTI_INT8 : dice.pick(floats);
  spec.out_dtype = dice.pick(floats);
  spec.k_step = dice.below(2);
  if (spec.dtype == TUTTI_INT8) {
    if (spec.out_dtype == TUTTI_FLOAT16) spec.int8_limit = 4;  // More would overflow.
    spec.row_scale = dice.one_in(2);
    spec.column_scale = dice.one_in(2);
  }
  if (dice.one_in(2)) spec.bias = dice.one_in(4) ? TUTTI_INT32 : dice.pick(floats);
  spec.bias_place = tutti_bias_place(dice.below(2));
  return spec;
}

CallVariant random_variant(Dice& dice) {
  return {tutti_fused_mode(dice.below(3)), dice.pick<size_t>({0, 1, 2, 3, 7, 1000}),
          dice.pick<size_t>({0, 0, 1, 5}), dice.one_in(2), dice.one_in(2)};
}

Sample within_a_twentieth(const CallSpec& spec) {
  Sample sample(spec, 8, 1);
  for (size_t index = 0; index < sample.expected.size(); ++index) {
    double& tolerance = sample.tolerance[index];
    tolerance = std::min(tolerance, 0.05 + 0.05 * std::abs(sample.expected[index]));
  }
  return sample;
}

Sample extreme_sample(size_t m, size_t k, size_t n, int ranks, int a_near, int b_near) {
  Sample sample({.m = m,
                 .k = k,
                 .n = n,
                 .dtype = TUTTI_INT8,
                 .bias = TUTTI_INT32,
                 .bias_place = TUTTI_BIAS_BEFORE_SCALING},
                ranks, k);
  for (Inputs& in : sample.inputs) {
    // One element in 256 is moved toward zero by one, so that the products have low bits.
    const auto move_near = [](Values& values, int end) {
      for (double& value : values) value = value != 0 ? end : end + (end < 0 ? 1 : -1);
    };
    move_near(in.a, a_near);
    move_near(in.b, b_near);
    in.bias.assign(n, -double(k) * a_near * b_near);
  }
  sample.solve();
  sample.tolerance.assign(m * n, 0);
  return sample;
}

void* BufferSpace::put(const Bytes& bytes) {
  const Buffer& buffer = buffers_.emplace_back(bytes.size(), Memory::fenced);
  std::ranges::copy(bytes, buffer.data());
  return buffer.data();
}

Bytes BufferSpace::get(const void* data, size_t size) {
  for (const Buffer& buffer : buffers_) RANK_CHECK(buffer.guards_intact());
  return {static_cast<const std::byte*>(data), static_cast<const std::byte*>(data) + size};
}

FusedPointer make_fused(const Rank& me) {
  tutti_fused* fused = nullptr;
  RANK_OK(tutti_fused_create(me.comm, nullptr, &fused));
  // Without this, a call that is meant to fail could fail a slow rank's tutti_fused_create.
  RANK_OK(tutti_barrier(me.comm, nullptr, nullptr));
  return {fused, tutti_fused_destroy};
}

Bytes check_sample(const Rank& me, tutti_fused* fused, const Sample& sample,
                   const CallVariant& variant, BufferSpace&& space) {
  const CallSpec& spec = sample.spec;
  const Inputs& in = sample.inputs[me.rank];
  const size_t m = spec.m, k = in.k, n = spec.n, padding = variant.padding;
  me.note(fmt::format("{} x {} x {}, types {} and {}, mode {}, {} tiles, padding {}{}{}", m, k, n,
                      +spec.dtype, +spec.out_dtype, +variant.mode, variant.tiles, padding,
                      variant.transposed ? ", transposed" : "",
                      variant.prepared ? ", prepared" : ""));
  size_t begin = 0, end = 0;
  RANK_OK(tutti_partition(m, me.size, me.rank, &begin, &end));
  const size_t rows = end - begin, each = element_size(spec.out_dtype);
  const Bytes blank(rows * n == 0 ? 0 : (rows * (n + padding) - padding) * each, filler);
  const auto leading = [&](size_t length) { return padding == 0 ? 0 : length + padding; };
  const auto put_floats = [&](const Values& values) {
    return static_cast<const float*>(space.put(encode(TUTTI_FLOAT32, values)));
  };

  tutti_matmul call{
      .struct_size = sizeof call,
      .m = m,
      .k = k,
      .n = n,
      .a = space.put(lay_out(in.a, m, k, spec.dtype, padding)),
      .lda = leading(k),
      .b = space.put(variant.transposed ? lay_out(transpose(in.b, k, n), n, k, spec.dtype, padding)
                                        : lay_out(in.b, k, n, spec.dtype, padding)),
      .ldb = leading(variant.transposed ? k : n),
      .out = space.put(blank),
      .ldout = leading(n),
      .bias = spec.bias ? space.put(encode(*spec.bias, in.bias)) : nullptr,
      .row_scale = put_floats(in.row_scale),
      .column_scale = put_floats(in.column_scale),
      .dtype = spec.dtype,
      .out_dtype = spec.out_dtype,
      .bias_dtype = spec.bias.value_or(TUTTI_BOOL),
      .bias_place = spec.bias_place,
      .mode = variant.mode,
      .b_transposed = variant.transposed,
      .tiles = variant.tiles};
  const tutti_options options = space.options();
  tutti_weights* weights = nullptr;
  if (variant.prepared) {
    RANK_OK(tutti_weights_create(&call, &options, &weights));
    call.b = nullptr;
    call.weights = weights;
  }
  RANK_OK(tutti_matmul_reduce_scatter(fused, &call, &options));
  Bytes out = space.get(call.out, blank.size());
  RANK_OK(tutti_weights_destroy(weights));
  space.clear();

  for (size_t row = 0; row < rows && n > 0; ++row) {
    const auto line = std::span(out).subspan(row * (n + padding) * each);
    const Values values = decode(spec.out_dtype, line.first(n * each));
    for (size_t column = 0; column < n; ++column) {
      const size_t index = (begin + row) * n + column;
      RANK_CHECK(std::abs(values[column] - sample.expected[index]) <= sample.tolerance[index],
                 "row {}, column {} is {}, not {}", begin + row, column, values[column],
                 sample.expected[index]);
    }
    if (row + 1 < rows) RANK_CHECK(holds(line.subspan(n * each, padding * each), {filler}));
  }
  return out;
}

}  // namespace tutti::testing
