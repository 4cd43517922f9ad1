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

Sample::Sample(const Form& of, int ranks, uint64_t seed) : form(of) {
  std::mt19937_64 random(seed);
  const auto elements = [&](size_t count, tutti_dtype dtype) {
    if (is_floating(dtype)) return draw(count, random, std::uniform_real_distribution(-1.0, 1.0));
    return draw(count, random, std::uniform_int_distribution(-of.int8_limit, of.int8_limit - 1));
  };
  for (int rank = 0; rank < ranks; ++rank) {
    const size_t k = form.k + rank * form.k_step;
    inputs.push_back({k, elements(form.m * k, form.dtype), elements(k * form.n, form.dtype),
                      form.bias ? elements(form.n, *form.bias) : Values(),
                      draw(form.row_scale ? form.m : 0, random, std::normal_distribution()),
                      draw(form.column_scale ? form.n : 0, random, std::normal_distribution())});
    if (form.bias_place == TUTTI_BIAS_AFTER_SUM) inputs.back().bias = inputs.front().bias;
  }
  solve();
}

void Sample::solve() {
  const size_t n = form.n;
  const bool is_before = form.bias_place == TUTTI_BIAS_BEFORE_SCALING;
  const double epsilon = std::ldexp(1, -24);
  expected.assign(form.m * n, 0);
  tolerance = expected;
  for (Inputs& in : inputs) {
    for (Values* values : {&in.a, &in.b}) round_to(form.dtype, *values);
    for (Values* values : {&in.row_scale, &in.column_scale}) round_to(TUTTI_FLOAT32, *values);
    if (form.bias) round_to(*form.bias, in.bias);
    for (size_t row = 0; row < form.m; ++row) {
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
                       (form.dtype == TUTTI_INT8 ? 0 : in.k * sizes[column]));
      }
    }
  }
  const int digits = form.out_dtype == TUTTI_FLOAT32   ? 24
                     : form.out_dtype == TUTTI_FLOAT16 ? 11
                                                       : 8;
  for (size_t index = 0; index < expected.size(); ++index) {
    if (!is_before) expected[index] += at_or(inputs.front().bias, index % n, 0);
    const double largest = std::abs(expected[index]) + tolerance[index];
    tolerance[index] += std::ldexp(largest, -digits) + epsilon * (1 + largest);
  }
}

Form random_form(Dice& dice) {
  const std::vector<size_t> lengths{0, 1, 1, 2, 3, 7, 13, 16, 31, 64, 67, 101};
  const std::vector floats{TUTTI_FLOAT32, TUTTI_FLOAT16, TUTTI_BFLOAT16};
  Form form{dice.pick(lengths), dice.pick(lengths), dice.pick(lengths)};
  form.dtype = dice.one_in(3) ? TUTTI_INT8 : dice.pick(floats);
  form.out_dtype = dice.pick(floats);
  form.k_step = dice.below(2);
  if (form.dtype == TUTTI_INT8) {
    if (form.out_dtype == TUTTI_FLOAT16) form.int8_limit = 4;  // Or it would overflow.
    form.row_scale = dice.one_in(2);
    form.column_scale = dice.one_in(2);
  }
  if (dice.one_in(2)) form.bias = dice.one_in(4) ? TUTTI_INT32 : dice.pick(floats);
  form.bias_place = tutti_bias_place(dice.below(2));
  return form;
}

Manner random_manner(Dice& dice) {
  return {tutti_fused_mode(dice.below(3)), dice.pick<size_t>({0, 1, 2, 3, 7, 1000}),
          dice.pick<size_t>({0, 0, 1, 5}), dice.one_in(2), dice.one_in(2)};
}

Sample within_a_twentieth(const Form& form) {
  Sample sample(form, 8, 1);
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
    // One element in 256 is drawn in by one, so that the products have low bits.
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

void* Site::put(const Bytes& bytes) {
  const Buffer& buffer = buffers_.emplace_back(bytes.size(), Memory::fenced);
  std::ranges::copy(bytes, buffer.data());
  return buffer.data();
}

Bytes Site::get(const void* data, size_t size) {
  for (const Buffer& buffer : buffers_) RANK_CHECK(buffer.guards_intact());
  return {static_cast<const std::byte*>(data), static_cast<const std::byte*>(data) + size};
}

FusedPointer make_fused(const Rank& me) {
  tutti_fused* fused = nullptr;
  RANK_OK(tutti_fused_create(me.comm, nullptr, &fused));
  // Or a call that is meant to fail could fail a slow rank's tutti_fused_create.
  RANK_OK(tutti_barrier(me.comm, nullptr, nullptr));
  return {fused, tutti_fused_destroy};
}

Bytes check_sample(const Rank& me, tutti_fused* fused, const Sample& sample, const Manner& manner,
                   Site&& site) {
  const Form& form = sample.form;
  const Inputs& in = sample.inputs[me.rank];
  const size_t m = form.m, k = in.k, n = form.n, padding = manner.padding;
  me.note(fmt::format("{} x {} x {}, types {} and {}, mode {}, {} tiles, padding {}{}{}", m, k, n,
                      +form.dtype, +form.out_dtype, +manner.mode, manner.tiles, padding,
                      manner.transposed ? ", transposed" : "",
                      manner.prepared ? ", prepared" : ""));
  size_t begin = 0, end = 0;
  RANK_OK(tutti_partition(m, me.size, me.rank, &begin, &end));
  const size_t rows = end - begin, each = element_size(form.out_dtype);
  const Bytes blank(rows * n == 0 ? 0 : (rows * (n + padding) - padding) * each, filler);
  const auto leading = [&](size_t length) { return padding == 0 ? 0 : length + padding; };
  const auto put_floats = [&](const Values& values) {
    return static_cast<const float*>(site.put(encode(TUTTI_FLOAT32, values)));
  };

  tutti_matmul call{
      .struct_size = sizeof call,
      .m = m,
      .k = k,
      .n = n,
      .a = site.put(lay_out(in.a, m, k, form.dtype, padding)),
      .lda = leading(k),
      .b = site.put(manner.transposed ? lay_out(transpose(in.b, k, n), n, k, form.dtype, padding)
                                      : lay_out(in.b, k, n, form.dtype, padding)),
      .ldb = leading(manner.transposed ? k : n),
      .out = site.put(blank),
      .ldout = leading(n),
      .bias = form.bias ? site.put(encode(*form.bias, in.bias)) : nullptr,
      .row_scale = put_floats(in.row_scale),
      .column_scale = put_floats(in.column_scale),
      .dtype = form.dtype,
      .out_dtype = form.out_dtype,
      .bias_dtype = form.bias.value_or(TUTTI_BOOL),
      .bias_place = form.bias_place,
      .mode = manner.mode,
      .b_transposed = manner.transposed,
      .tiles = manner.tiles};
  const tutti_options options = site.options();
  tutti_weights* weights = nullptr;
  if (manner.prepared) {
    RANK_OK(tutti_weights_create(&call, &options, &weights));
    call.b = nullptr;
    call.weights = weights;
  }
  RANK_OK(tutti_matmul_reduce_scatter(fused, &call, &options));
  Bytes out = site.get(call.out, blank.size());
  RANK_OK(tutti_weights_destroy(weights));
  site.clear();

  for (size_t row = 0; row < rows && n > 0; ++row) {
    const auto line = std::span(out).subspan(row * (n + padding) * each);
    const Values values = decode(form.out_dtype, line.first(n * each));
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
