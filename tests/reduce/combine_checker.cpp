#include "tests/reduce/combine_checker.hpp"

#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <catch2/catch.hpp>
#include <cmath>
#include <cstring>

#include "lib/reduce/types.hpp"

namespace tutti::testing {

GuardedMemory::GuardedMemory() {
  void* mapping =
      mmap(nullptr, capacity + 2 * page_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  REQUIRE(mapping != MAP_FAILED);
  begin_ = static_cast<std::byte*>(mapping) + page_;
  REQUIRE(mprotect(begin_, capacity, PROT_READ | PROT_WRITE) == 0);
}

GuardedMemory::~GuardedMemory() { munmap(begin_ - page_, capacity + 2 * page_); }

std::byte* GuardedMemory::place(const Bytes& bytes, unsigned choice) const {
  const std::array<size_t, 3> offsets{0, capacity - bytes.size(), 1 + choice % 64};
  std::byte* data = begin_ + offsets[choice % 3];
  std::ranges::copy(bytes, data);
  return data;
}

Bytes CombineChecker::elements(tutti_dtype dtype, size_t count, size_t terms) {
  const size_t size = element_size(dtype) / parts(dtype);
  Bytes bytes(count * element_size(dtype));
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random_());
  if (is_floating(dtype) && below(2 * terms) != 0) {
    Values values(count * parts(dtype));
    for (double& x : values) x = std::exp2(below(4001) / 2000.0 - 1) * (below(2) ? 1 : -1);
    bytes = encode(dtype, values);
  }
  const Bytes special =
      encode(dtype, is_floating(dtype) ? Values{0, -0.0, 1, -1, NAN, INFINITY, -INFINITY, 0}
                                       : Values{0, 0, 0, 0, 1, -1, 127, 128});
  for (size_t at = 0; at < bytes.size(); at += size) {
    if (below(terms) == 0) std::memcpy(&bytes[at], &special[below(8) * size], size);
  }
  return bytes;
}

void CombineChecker::check(tutti_dtype dtype, tutti_op op, size_t terms, size_t count) {
  if (op == TUTTI_AVG && !is_floating(dtype)) return check_integer_mean(dtype, terms, count);
  const bool wide_partials = below(2);
  const int ranks = below(3) == 0 ? 0 : terms;
  const size_t partial_odds = below(3);
  const bool wide = is_floating(dtype) && element_size(dtype) < 4 && op != TUTTI_MIN &&
                    op != TUTTI_MAX && (wide_partials || op == TUTTI_AVG);
  const tutti_dtype partial_type = wide ? TUTTI_FLOAT32 : dtype;
  const tutti_dtype out_type = ranks == 0 ? partial_type : dtype;

  std::vector<Bytes> inputs;
  std::vector<Bytes> as_partials;
  std::vector<Term> list;
  for (size_t i = 0; i < terms; ++i) {
    const bool partial = below(3) < partial_odds;
    const tutti_dtype type = partial ? partial_type : dtype;
    inputs.push_back(elements(type, count, terms));
    as_partials.push_back(convert(type, partial_type, inputs.back()));
    list.push_back({nullptr, partial});
  }
  const tutti_op step = op == TUTTI_AVG && ranks == 0 ? TUTTI_SUM : op;
  const Bytes expected = convert(partial_type, out_type, reduce(partial_type, step, as_partials));

  for (const VectorLevel& level : levels_) {
    const Reduction reduction = level.find_reduction(dtype, op, wide_partials);
    for (size_t i = 0; i < terms; ++i) {
      list[i].data =
          i < buffers_.size() ? buffers_[i].place(inputs[i], random_()) : inputs[i].data();
    }
    const size_t target = below(2 * std::min(terms, buffers_.size()));
    const bool in_place =
        target < std::min(terms, buffers_.size()) && inputs[target].size() == expected.size();
    std::byte* out = in_place ? buffers_[target].place(inputs[target], 1)
                              : out_.place(Bytes(expected.size(), std::byte{0x5a}), random_());
    if (in_place) list[target].data = out;
    reduction.combine(out, list, count, ranks);

    bool right = reduction.partial_size == element_size(partial_type) &&
                 same_values(out_type, {out, expected.size()}, expected);
    for (size_t i = 0; i < terms; ++i) {
      right &= list[i].data == out || std::equal(inputs[i].begin(), inputs[i].end(), list[i].data);
    }
    if (!right) {
      FAIL(fmt::format("{}: {} of {} terms of {} x {}, ranks {}, wide_partials {}, in place {}",
                       level.name, op_names[op], terms, count, types[dtype].name, ranks,
                       wide_partials, in_place));
    }
  }
  SUCCEED();
}

// The format of an integer mean's partial results is private to the library, so each partial
// result is made by a call of `combine`.
void CombineChecker::check_integer_mean(tutti_dtype dtype, size_t terms, size_t count) {
  std::vector<Bytes> inputs(terms);
  for (Bytes& input : inputs) input = elements(dtype, count, terms);
  const Bytes expected = reduce(dtype, TUTTI_AVG, inputs);
  for (const VectorLevel& level : levels_) {
    const Reduction mean = level.find_reduction(dtype, TUTTI_AVG, below(2));
    std::vector<Term> list(terms);
    for (size_t i = 0; i < terms; ++i) {
      list[i].data = i < 10 ? buffers_[i].place(inputs[i], random_()) : inputs[i].data();
    }
    for (size_t step = 10; step < 14 && list.size() > 2 && below(4) != 0; ++step) {
      const size_t joined = 2 + below(list.size() - 2);
      std::byte* sum = buffers_[step].place(Bytes(count * mean.partial_size), random_());
      mean.combine(sum, std::span(list).last(joined), count, 0);
      list.resize(list.size() - joined);
      list.insert(list.begin() + std::ssize(list) / 2, {sum, true});
    }
    std::byte* out = out_.place(Bytes(expected.size()), random_());
    mean.combine(out, list, count, static_cast<int>(terms));
    CAPTURE(level.name, types[dtype].name, terms, count);
    REQUIRE(same_values(dtype, {out, expected.size()}, expected));
  }
}

}  // namespace tutti::testing
