// The loops of the reductions, and the table that gives each type and operator its loop. This file
// is compiled once for each instruction set, into the namespace that TUTTI_LEVEL names.
#include "lib/reduce/chunked.hpp"
#include "lib/reduce/float_mode.hpp"
#include "lib/reduce/levels.hpp"
#include "lib/reduce/operators.hpp"

#define TUTTI_QUOTE(name) #name
#define TUTTI_NAME(name) TUTTI_QUOTE(name)

namespace tutti::TUTTI_LEVEL {
namespace {

using std::byte;
using Terms = std::span<const Term>;

template <class Format>
constexpr size_t scalar_size = sizeof(Scalar<typename Format::Stored>);

template <class Format>
auto load_values(const byte* data, size_t at, auto count) {
  return Format::decode(load<typename Format::Stored>(data + at * scalar_size<Format>, count));
}

template <class Format>
void store_values(byte* data, size_t at, auto count, auto values) {
  store(data + at * scalar_size<Format>, count, Format::encode(values));
}

// S(First, First + Width) of term(0), term(1) and so on, cut short where the terms end. There are
// at least three. Every step of a loop takes the same branches.
template <class Op, size_t First = 0, size_t Width = kernel_terms>
auto in_order(size_t terms, auto term) {
  if constexpr (Width == 1) {
    return term(First);
  } else {
    constexpr size_t half = Width / 2;
    auto left = in_order<Op, First, half>(terms, term);
    if (First + half >= 3 && First + half >= terms) return left;
    return Op::join(left, in_order<Op, First + half, half>(terms, term));
  }
}

// One pass over terms that all have the format of the result. No local of a struct type is const,
// because g++ 12 would then keep it in memory.
template <class Format, class Op>
struct Loops {
  using Values = decltype(Format::decode(typename Format::Stored{}));
  static constexpr size_t width = length<typename Format::Stored>;
  static constexpr Count<width> whole{};
  // Only the reductions that programs spend their time in are worth unrolling.
  static constexpr bool unrolled = scalar_size<Format> > 1 &&
                                   (std::is_same_v<Op, Sum> ||
                                    std::is_same_v<Op, FloatMean<float>>);

  // Conversions fill the CPU's reorder buffer, which leaves too few loads in flight.
  template <size_t Vectors>
  static void look_ahead(const byte* data, size_t at) {
    if constexpr (!std::is_same_v<Values, typename Format::Stored>) {
      const uintptr_t ahead = reinterpret_cast<uintptr_t>(data) + at * scalar_size<Format> + 1024;
      for (size_t i = 0; i < Vectors * sizeof(typename Format::Stored); i += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead + i));
      }
    }
  }

  static void run(byte* out, Terms terms, size_t count, int ranks) {
    if (terms.size() != 2) return several(out, terms, count, ranks);
    two(out, terms[0].data, terms[1].data, count, ranks);
  }

  [[gnu::flatten]] static void two(byte* out, const byte* a, const byte* b, size_t count,
                                   int ranks) {
    auto finish = Op::finisher(ranks);
    auto step = [=](size_t at, auto n) {
      store_values<Format>(
          out, at, n,
          finish(Op::join(load_values<Format>(a, at, n), load_values<Format>(b, at, n))));
    };
    size_t at = 0;
    if (count >= width) {
      for (; unrolled && count - at >= 4 * width; at += 4 * width) {
        look_ahead<4>(a, at);
        look_ahead<4>(b, at);
#pragma GCC unroll 4
        for (size_t i = 0; i < 4; ++i) step(at + i * width, whole);
      }
      for (; count - at >= width; at += width) step(at, whole);
    }
    in_pieces<width / 2, unrolled>(at, count, step);
  }

  [[gnu::flatten, gnu::noinline]] static void several(byte* out, Terms terms, size_t count,
                                                      int ranks) {
    auto finish = Op::finisher(ranks);
    auto step = [=](size_t at, auto n) {
      auto term = [=](size_t i) { return load_values<Format>(terms[i].data, at, n); };
      store_values<Format>(out, at, n, finish(in_order<Op>(terms.size(), term)));
    };
    size_t at = 0;
    if constexpr (unrolled) {
      // Two vectors at a time share the branches, and the loads of the terms' addresses.
      for (; count - at >= 2 * width; at += 2 * width) {
        for (const Term& term : terms) look_ahead<2>(term.data, at);
        auto result = in_order<Op>(terms.size(), [=](size_t i) {
          return Pair<Values>{load_values<Format>(terms[i].data, at, whole),
                              load_values<Format>(terms[i].data, at + width, whole)};
        });
        store_values<Format>(out, at, whole, finish(result.first));
        store_values<Format>(out, at + width, whole, finish(result.second));
      }
    } else {
      for (; count - at >= width; at += width) step(at, whole);
    }
    in_pieces<width, unrolled>(at, count, step);
  }
};

template <class From, class To>
[[gnu::flatten]] void transform(byte* out, const byte* in, size_t count, auto function) {
  constexpr size_t width = length<typename From::Stored>;
  auto step = [=](size_t at, auto n) {
    store_values<To>(out, at, n, function(load_values<From>(in, at, n)));
  };
  size_t at = 0;
  for (; count - at >= width; at += width) step(at, Count<width>());
  in_pieces<width, false>(at, count, step);
}

template <class From, class To>
void convert(byte* out, const byte* in, size_t count) {
  transform<From, To>(out, in, count, [](auto x) { return x; });
}

// Reduction::combine for elements that are combined at their own size, of Parts scalars each.
template <class Format, class Op, size_t Parts>
void combine(byte* out, Terms terms, size_t count, int ranks) {
  if (terms.size() <= kernel_terms) [[likely]]
    return Loops<Format, Op>::run(out, terms, count * Parts, ranks);
  constexpr size_t size = scalar_size<Format> * Parts;
  static constexpr ChunkKernels kernels{combine<Format, Op, Parts>, size, size};
  combine_in_chunks(out, terms, count, ranks, kernels);
}

// One pass over two terms, where they and the result do not all have one format.
template <class A, class B, class Result, class Op>
[[gnu::flatten, gnu::noinline]] void join_formats(byte* out, const byte* a, const byte* b,
                                                  size_t count, int ranks) {
  constexpr size_t width = length<typename Result::Stored>;
  auto finish = Op::finisher(ranks);
  auto step = [=](size_t at, auto n) {
    store_values<Result>(out, at, n,
                         finish(Op::join(load_values<A>(a, at, n), load_values<B>(b, at, n))));
  };
  size_t at = 0;
  for (; count - at >= 2 * width; at += 2 * width) {
    Loops<A, Op>::template look_ahead<2>(a, at);
    Loops<B, Op>::template look_ahead<2>(b, at);
    step(at, Count<width>());
    step(at + width, Count<width>());
  }
  in_pieces<width, false>(at, count, step);
}

// A step of a ring, a butterfly or a binomial tree on floats of 16 bits with float32 partials: two
// terms, of which one is partial or else the result is. Sums and products commute.
template <class Format, class Op>
void join_with_partials(byte* out, Term a, Term b, size_t count, int ranks) {
  using Wide = Plain<float>;
  auto* loop = join_formats<Format, Format, Wide, Op>;
  if (a.partial && b.partial) {
    loop = ranks == 0 ? Loops<Wide, Op>::two : join_formats<Wide, Wide, Format, Op>;
  } else if (a.partial || b.partial) {
    loop =
        ranks == 0 ? join_formats<Wide, Format, Wide, Op> : join_formats<Wide, Format, Format, Op>;
  }
  loop(out, b.partial ? b.data : a.data, b.partial ? a.data : b.data, count, ranks);
}

// The float32 or float64 in which a format's elements are combined.
template <class Format>
using Widened = Scalar<decltype(Format::decode(typename Format::Stored{}))>;

// Reduction::combine for elements that are combined in a wider type.
template <class Format, class Op, bool WidePartials>
void combine_narrow(byte* out, Terms terms, size_t count, int ranks) {
  using Wide = Plain<Widened<Format>>;
  constexpr bool is_float = std::is_same_v<Wide, Plain<float>>;
  // The time of float8 goes into its conversions, so loops of its own would gain little.
  if constexpr (!is_float || scalar_size<Format> == 2) {
    bool direct = terms.size() <= kernel_terms && !(WidePartials && ranks == 0);
    for (const Term& term : terms) direct = direct && !(WidePartials && term.partial);
    using Direct = std::conditional_t<std::is_same_v<Format, Bfloat16>, Bfloat16Pairs, Format>;
    if (direct) return Loops<Direct, Op>::run(out, terms, count, ranks);
    if constexpr (is_float && WidePartials) {
      if (terms.size() == 2) {
        return join_with_partials<Format, Op>(out, terms[0], terms[1], count, ranks);
      }
    }
  }
  static constexpr ChunkKernels kernels{.kernel = combine<Wide, Op, 1>,
                                        .wide_size = scalar_size<Wide>,
                                        .size = scalar_size<Format>,
                                        .widen = convert<Format, Wide>,
                                        .narrow = convert<Wide, Format>,
                                        .wide_partials = WidePartials};
  combine_in_chunks(out, terms, count, ranks, kernels);
}

// Reduction::combine for a mean of 64-bit integers, whose partials have 128 bits.
template <class T>
void mean_in_128_bits(byte* out, Terms terms, size_t count, int ranks) {
  for (size_t i = 0; i < count; ++i) {
    __int128_t sum = 0;
    for (const Term& term : terms) {
      sum += term.partial ? read<__int128_t>(term.data + i * sizeof sum)
                          : read<T>(term.data + i * sizeof(T));
    }
    if (ranks == 0) {
      std::memcpy(out + i * sizeof sum, &sum, sizeof sum);
    } else {
      // Most sums fit 64 bits, whose division is one instruction.
      const auto low = static_cast<int64_t>(sum);
      const auto mean = static_cast<T>(low == sum ? low / ranks : sum / ranks);
      std::memcpy(out + i * sizeof(T), &mean, sizeof mean);
    }
  }
}

template <Combine Function>
void in_standard_mode(byte* out, Terms terms, size_t count, int ranks) {
  if (!mode_is_standard()) [[unlikely]]
    return call_in_standard_mode(Function, out, terms, count, ranks);
  Function(out, terms, count, ranks);
}

// Reductions by integer instructions, by floating-point ones, and by way of a wider float.
template <class Format, class Op, size_t Parts = 1>
constexpr Reduction exact{combine<Format, Op, Parts>, Parts* scalar_size<Format>};

template <class T, class Op, size_t Parts = 1>
constexpr Reduction rounded{in_standard_mode<combine<Plain<T>, Op, Parts>>, Parts * sizeof(T)};

template <class Format, class Op, bool WidePartials>
constexpr Reduction widened{in_standard_mode<combine_narrow<Format, Op, WidePartials>>,
                            WidePartials ? sizeof(Widened<Format>) : scalar_size<Format>};

Reduction for_bool(tutti_op op) {
  if (op == TUTTI_BXOR) return exact<Bool, Xor>;
  if (op == TUTTI_PROD || op == TUTTI_MIN || op == TUTTI_BAND) return exact<Bool, And>;
  return exact<Bool, Or>;
}

template <class T>
Reduction for_integer_mean() {
  if constexpr (sizeof(T) == 8) {
    return {mean_in_128_bits<T>, sizeof(__int128_t)};
  } else {
    return widened<IntegerAsDouble<T>, FloatMean<double>, true>;
  }
}

template <class T>
Reduction for_integer(tutti_op op) {
  using Wrapping = Unsigned<sizeof(T)>;
  if (op == TUTTI_SUM) return exact<Plain<Wrapping>, Sum>;
  if (op == TUTTI_PROD) return exact<Plain<Wrapping>, Product>;
  if (op == TUTTI_MIN) return exact<Plain<T>, Min>;
  if (op == TUTTI_MAX) return exact<Plain<T>, Max>;
  if (op == TUTTI_AVG) return for_integer_mean<T>();
  if (op == TUTTI_BAND) return exact<Plain<uint8_t>, And, sizeof(T)>;
  if (op == TUTTI_BOR) return exact<Plain<uint8_t>, Or, sizeof(T)>;
  return exact<Plain<uint8_t>, Xor, sizeof(T)>;
}

template <class L>
Reduction for_order(tutti_op op) {
  return op == TUTTI_MIN ? exact<Ordered<L, true>, Min> : exact<Ordered<L, false>, Max>;
}

template <class Real, class L>
Reduction for_real(tutti_op op) {
  if (op == TUTTI_SUM) return rounded<Real, Sum>;
  if (op == TUTTI_PROD) return rounded<Real, Product>;
  if (op == TUTTI_AVG) return rounded<Real, FloatMean<Real>>;
  return for_order<L>(op);
}

template <class Format, class L>
Reduction for_narrow(tutti_op op, bool wide) {
  if (op == TUTTI_SUM) return wide ? widened<Format, Sum, true> : widened<Format, Sum, false>;
  if (op == TUTTI_PROD) {
    return wide ? widened<Format, Product, true> : widened<Format, Product, false>;
  }
  if (op == TUTTI_AVG) return widened<Format, FloatMean<float>, true>;
  return for_order<L>(op);
}

template <class Real, class L>
Reduction for_complex(tutti_op op) {
  if (op == TUTTI_SUM) return rounded<Real, Sum, 2>;
  if (op == TUTTI_PROD) return rounded<Real, ComplexProduct, 2>;
  if (op == TUTTI_AVG) return rounded<Real, FloatMean<Real>, 2>;
  if (op == TUTTI_MIN) return exact<Plain<typename L::Bits>, ComplexChoice<L, true>, 2>;
  return exact<Plain<typename L::Bits>, ComplexChoice<L, false>, 2>;
}

Reduction find_reduction(tutti_dtype dtype, tutti_op op, bool wide_partials) {
  if (dtype == TUTTI_BOOL) return for_bool(op);
  if (dtype == TUTTI_INT8) return for_integer<int8_t>(op);
  if (dtype == TUTTI_INT16) return for_integer<int16_t>(op);
  if (dtype == TUTTI_INT32) return for_integer<int32_t>(op);
  if (dtype == TUTTI_INT64) return for_integer<int64_t>(op);
  if (dtype == TUTTI_UINT8) return for_integer<uint8_t>(op);
  if (dtype == TUTTI_UINT16) return for_integer<uint16_t>(op);
  if (dtype == TUTTI_UINT32) return for_integer<uint32_t>(op);
  if (dtype == TUTTI_UINT64) return for_integer<uint64_t>(op);
  if (dtype == TUTTI_FLOAT16) return for_narrow<Float16, Float16Layout>(op, wide_partials);
  if (dtype == TUTTI_BFLOAT16) return for_narrow<Bfloat16, Bfloat16Layout>(op, wide_partials);
  if (dtype == TUTTI_FLOAT8_E4M3) return for_narrow<E4m3, E4m3Layout>(op, wide_partials);
  if (dtype == TUTTI_FLOAT8_E5M2) return for_narrow<E5m2, E5m2Layout>(op, wide_partials);
  if (dtype == TUTTI_FLOAT32) return for_real<float, Float32Layout>(op);
  if (dtype == TUTTI_FLOAT64) return for_real<double, Float64Layout>(op);
  if (dtype == TUTTI_COMPLEX64) return for_complex<float, Float32Layout>(op);
  return for_complex<double, Float64Layout>(op);
}

template <class Format, class Real = float>
void multiply(byte* out, const byte* in, size_t count, Factor factor) {
  Real by{};
  if (factor.form == Factor::Form::real) {
    by = static_cast<Real>(factor.real);
  } else {
    convert<Format, Plain<Real>>(reinterpret_cast<byte*>(&by),
                                 reinterpret_cast<byte*>(&factor.bits), 1);
  }
  transform<Format, Format>(out, in, count, [by](auto x) { return x * by; });
}

void scale(byte* out, const byte* in, size_t count, tutti_dtype dtype, Factor factor) {
  if (!mode_is_standard()) return call_in_standard_mode(scale, out, in, count, dtype, factor);
  if (dtype == TUTTI_COMPLEX64 || dtype == TUTTI_COMPLEX128) count *= 2;
  auto* kernel = multiply<Plain<double>, double>;
  if (dtype == TUTTI_FLOAT32 || dtype == TUTTI_COMPLEX64) kernel = multiply<Plain<float>>;
  if (dtype == TUTTI_FLOAT16) kernel = multiply<Float16>;
  if (dtype == TUTTI_BFLOAT16) kernel = multiply<Bfloat16>;
  if (dtype == TUTTI_FLOAT8_E4M3) kernel = multiply<E4m3>;
  if (dtype == TUTTI_FLOAT8_E5M2) kernel = multiply<E5m2>;
  // A wrapped product has the same bits whether the type is signed or not.
  if (dtype == TUTTI_INT8 || dtype == TUTTI_UINT8) kernel = multiply<Plain<uint8_t>, uint8_t>;
  if (dtype == TUTTI_INT16 || dtype == TUTTI_UINT16) kernel = multiply<Plain<uint16_t>, uint16_t>;
  if (dtype == TUTTI_INT32 || dtype == TUTTI_UINT32) kernel = multiply<Plain<uint32_t>, uint32_t>;
  if (dtype == TUTTI_INT64 || dtype == TUTTI_UINT64) kernel = multiply<Plain<uint64_t>, uint64_t>;
  kernel(out, in, count, factor);
}

}  // namespace

constinit const VectorLevel level{TUTTI_NAME(TUTTI_LEVEL), find_reduction, scale};

}  // namespace tutti::TUTTI_LEVEL
