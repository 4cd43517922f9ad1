// A move is the data path of one step for one block of a tile: a copy, or a reduction of several
// sources, to several destinations. Each function does one thread's share, in packs of 16 bytes.
// kernel.hpp says what a Machine is.
#pragma once

#include "transports/cuda_ipc/arithmetic.hpp"
#include "transports/cuda_ipc/launch.hpp"

#ifdef __CUDACC__
#define TUTTI_UNROLL _Pragma("unroll")
#define TUTTI_NO_UNROLL _Pragma("unroll 1")
#else
#define TUTTI_UNROLL
#define TUTTI_NO_UNROLL
#endif

namespace tutti::cuda {

struct alignas(pack_bytes) Pack {
  uint64_t low;
  uint64_t high;
};

inline constexpr uint32_t block_bytes = block_threads * pack_bytes;  // In one pack of each thread.

TUTTI_INLINE uint64_t in_whole_packs(uint64_t bytes) {
  return (bytes + pack_bytes - 1) / pack_bytes * pack_bytes;
}

// Where an operand of a step lies in the current tile.
struct alignas(8) Port {
  // A message that is `lent` is read from the sender's buffer, and so is not written at all.
  enum Form : uint8_t { absent, local, plain, packets, lent };

  Address data;
  Address slot;
  uint64_t signature;
  uint32_t number;
  uint32_t bytes;
  Form form;
  bool is_wide;  // Its elements are partial results that are larger than the caller's.
};

struct Move {
  const Port* sources;
  const Port* destinations;
  int terms;
  int copies;
  Address from;  // The local source, and the local destination.
  Address to;
  uint32_t offset;  // Of the block in a message of the caller's elements, or of wide ones.
  uint32_t wide_offset;
  uint32_t bytes;  // In the caller's elements.
  int scaled;      // The term to which the factor applies, or -1.
  tutti_op op;
  int32_t divisor;
  bool is_factor_real;  // If not, `factor` holds an element.
  uint64_t factor;
};

// The end of a buffer, and all of one that is not aligned, goes in words or in bytes.
template <class Machine>
TUTTI_OUTLINE Pack load_pieces(Address from, uint32_t bytes) {
  const uint32_t step = (from | bytes) % 4 == 0 ? 4 : 1;
  Pack pack{};
  TUTTI_NO_UNROLL
  for (uint32_t at = 0; at < bytes && at < pack_bytes; at += step) {
    uint64_t piece = 0;
    if (step == 4) piece = Machine::template load<uint32_t>(from + at);
    if (step == 1) piece = Machine::template load<uint8_t>(from + at);
    pack.low |= at < 8 ? piece << 8 * at : 0;
    pack.high |= at < 8 ? 0 : piece << 8 * (at % 8);
  }
  return pack;
}

template <class Machine>
TUTTI_OUTLINE void store_pieces(Address to, uint32_t bytes, Pack pack) {
  const uint32_t step = (to | bytes) % 4 == 0 ? 4 : 1;
  TUTTI_NO_UNROLL
  for (uint32_t at = 0; at < bytes && at < pack_bytes; at += step) {
    const uint64_t piece = (at < 8 ? pack.low : pack.high) >> 8 * (at % 8);
    if (step == 4) Machine::store(to + at, static_cast<uint32_t>(piece));
    if (step == 1) Machine::store(to + at, static_cast<uint8_t>(piece));
  }
}

// These two take the bytes that are left from the address on.
template <class Machine>
TUTTI_INLINE Pack load_pack(Address from, uint32_t bytes) {
  const bool whole = from % pack_bytes == 0 && bytes >= pack_bytes;
  return whole ? Machine::template load<Pack>(from) : load_pieces<Machine>(from, bytes);
}

template <class Machine>
TUTTI_INLINE void store_pack(Address to, uint32_t bytes, Pack pack) {
  if (to % pack_bytes == 0 && bytes >= pack_bytes) return Machine::store(to, pack);
  store_pieces<Machine>(to, bytes, pack);
}

// The header was stored after these packets, so they are on their way if they have not come.
template <class Machine>
TUTTI_OUTLINE Pack load_packets(Address from, uint32_t number) {
  while (true) {
    const Pack left = Machine::peek_pack(from);
    const Pack right = Machine::peek_pack(from + pack_bytes);
    if (left.low >> 32 == number && left.high >> 32 == number && right.low >> 32 == number &&
        right.high >> 32 == number) {
      return {uint32_t(left.low) | left.high << 32, uint32_t(right.low) | right.high << 32};
    }
    Machine::pause();
  }
}

template <class Machine>
TUTTI_INLINE void store_packets(Address to, uint32_t number, Pack pack) {
  Machine::post(to, Pack{packet_of(pack.low, number), packet_of(pack.low >> 32, number)});
  Machine::post(to + pack_bytes,
                Pack{packet_of(pack.high, number), packet_of(pack.high >> 32, number)});
}

// In these two, `at` and `end` count the port's own bytes from the start of the block.
template <class Machine>
TUTTI_INLINE Pack read(const Move& move, const Port& port, uint32_t at, uint32_t end) {
  const uint32_t in_message = at + (port.is_wide ? move.wide_offset : move.offset);
  if (port.form == Port::packets) {
    return load_packets<Machine>(port.data + 2 * Address{in_message}, port.number);
  }
  return load_pack<Machine>(port.form == Port::local ? move.from + at : port.data + in_message,
                            end - at);
}

template <class Machine>
TUTTI_INLINE void write(const Move& move, uint32_t at, uint32_t end, Pack pack) {
  TUTTI_NO_UNROLL
  for (int index = 0; index < move.copies; ++index) {
    const Port& port = move.destinations[index];
    const uint32_t in_message = at + (port.is_wide ? move.wide_offset : move.offset);
    if (port.form == Port::packets) {
      store_packets<Machine>(port.data + 2 * Address{in_message}, port.number, pack);
    } else if (port.form == Port::plain) {
      Machine::store(port.data + in_message, pack);
    } else if (port.form == Port::local) {
      store_pack<Machine>(move.to + at, end - at, pack);
    }
  }
}

// The elements of a pack, decoded.
template <class Format>
struct DecodedPack {
  using Stored = typename Format::Stored;
  using Value = typename Format::Value;
  static constexpr int width = pack_bytes / sizeof(Stored);
  struct Codes {
    Stored lane[width];
  };

  static TUTTI_INLINE DecodedPack decode(Pack pack) {
    const auto codes = bits_as<Codes>(pack);
    DecodedPack lanes;
    TUTTI_UNROLL
    for (int i = 0; i < width; ++i) lanes.lane[i] = Format::decode(codes.lane[i]);
    return lanes;
  }

  [[nodiscard]] TUTTI_INLINE Pack encode(bool saturates) const {
    Codes codes;
    TUTTI_UNROLL
    for (int i = 0; i < width; ++i) codes.lane[i] = Format::encode(lane[i], saturates);
    return bits_as<Pack>(codes);
  }

  template <tutti_op Op>
  TUTTI_INLINE void absorb(const DecodedPack& other) {
    TUTTI_UNROLL
    for (int i = 0; i < width; ++i) lane[i] = join<Op>(lane[i], other.lane[i]);
  }

  // Every thread takes the same branch, which costs nothing beside the loads.
  TUTTI_INLINE void absorb(tutti_op op, const DecodedPack& other) {
    if (op == TUTTI_SUM || op == TUTTI_AVG) return absorb<TUTTI_SUM>(other);
    if (op == TUTTI_PROD) return absorb<TUTTI_PROD>(other);
    if (op == TUTTI_MIN) return absorb<TUTTI_MIN>(other);
    absorb<TUTTI_MAX>(other);
  }

  Value lane[width];
};

template <class Format>
TUTTI_OUTLINE Pack scaled(Pack pack, uint64_t factor, bool is_real) {
  using Value = typename Format::Value;
  Value by = DecodedPack<Format>::decode({factor, 0}).lane[0];
  if constexpr (std::is_floating_point_v<Value>) {
    if (is_real) by = static_cast<Value>(bits_as<double>(factor));
  }
  auto lanes = DecodedPack<Format>::decode(pack);
  TUTTI_UNROLL
  for (auto& value : lanes.lane) value = join<TUTTI_PROD>(value, by);
  return lanes.encode(true);
}

// A wide partial result is the decoded value, as it is.
template <class Format>
struct WidePacks {
  static constexpr uint32_t ratio = sizeof(DecodedPack<Format>) / pack_bytes;
  Pack packs[ratio];
};

template <class Machine, class Format>
TUTTI_INLINE DecodedPack<Format> read_term(const Move& move, int term, uint32_t at) {
  constexpr uint32_t ratio = WidePacks<Format>::ratio;
  const Port& port = move.sources[term];
  if constexpr (ratio > 1) {
    if (port.is_wide) {
      WidePacks<Format> wide{};
      TUTTI_UNROLL
      for (uint32_t index = 0; index < ratio; ++index) {
        const uint32_t from = at * ratio + index * pack_bytes;
        if (from >= move.bytes * ratio) break;
        wide.packs[index] = read<Machine>(move, port, from, move.bytes * ratio);
      }
      return bits_as<DecodedPack<Format>>(wide);
    }
  }
  Pack pack = read<Machine>(move, port, at, move.bytes);
  // Integers are scaled only for a sum, in which they keep their width.
  if constexpr (std::is_floating_point_v<typename Format::Value> ||
                (std::is_integral_v<typename Format::Value> && ratio == 1)) {
    if (term == move.scaled) pack = scaled<Format>(pack, move.factor, move.is_factor_real);
  }
  return DecodedPack<Format>::decode(pack);
}

template <class Machine, class Format>
TUTTI_INLINE void write_result(const Move& move, uint32_t at, DecodedPack<Format> result) {
  constexpr uint32_t ratio = WidePacks<Format>::ratio;
  if constexpr (ratio > 1) {
    if (move.destinations[0].is_wide) {
      const auto wide = bits_as<WidePacks<Format>>(result);
      TUTTI_NO_UNROLL
      for (uint32_t index = 0; index < ratio; ++index) {
        const uint32_t to = at * ratio + index * pack_bytes;
        if (to >= move.bytes * ratio) break;
        write<Machine>(move, to, move.bytes * ratio, wide.packs[index]);
      }
      return;
    }
  }
  // Only sums of real numbers are divided, since that of complex ones is taken as two of those.
  if constexpr (std::is_floating_point_v<typename Format::Value> || ratio > 1) {
    if (move.divisor != 1) {
      TUTTI_UNROLL
      for (auto& value : result.lane) value = quotient<typename Format::Value>(value, move.divisor);
    }
  }
  write<Machine>(move, at, move.bytes, result.encode(move.op != TUTTI_MIN && move.op != TUTTI_MAX));
}

// The order S(0, n) of docs/reference/numbers.md is that of a binary counter: pairs are joined, and
// then any two sums of equally many terms. The two smallest sizes stay in registers.
template <class Machine, class Format>
TUTTI_OUTLINE void combine(const Move& move, uint32_t first) {
  // CUDA gives each thread 1 KiB of stack. A launch that needs more first waits for the device.
  constexpr int max_eights = 6;
  static_assert(8 << max_eights >= max_terms);
  const tutti_op op = move.op;
  for (uint32_t at = first; at < move.bytes; at += block_bytes) {
    DecodedPack<Format> two{}, four{}, sum{}, eights[max_eights];
    int depth = 0;
    TUTTI_NO_UNROLL
    for (int term = 0; term < move.terms; term += 2) {
      sum = read_term<Machine, Format>(move, term, at);
      if (term + 1 < move.terms) sum.absorb(op, read_term<Machine, Format>(move, term + 1, at));
      const bool is_last = term + 2 >= move.terms;
      if ((term & 2) != 0) two.absorb(op, sum), sum = two;
      if (!is_last && (term & 2) == 0) {
        two = sum;
        continue;
      }
      if ((term & 4) != 0) four.absorb(op, sum), sum = four;
      if (!is_last && (term & 4) == 0) {
        four = sum;
        continue;
      }
      TUTTI_NO_UNROLL
      for (int done = term / 8; is_last ? depth > 0 : done % 2 == 1; done /= 2) {
        eights[--depth].absorb(op, sum);
        sum = eights[depth];
      }
      if (!is_last) eights[depth++] = sum;
    }
    write_result<Machine, Format>(move, at, sum);
  }
}

// Integers give the same result in any order.
template <class Machine, class Format>
TUTTI_OUTLINE void combine_integers(const Move& move, uint32_t first) {
  for (uint32_t at = first; at < move.bytes; at += block_bytes) {
    DecodedPack<Format> total{};
    TUTTI_NO_UNROLL
    for (int term = 0; term < move.terms; ++term) {
      const DecodedPack<Format> next = read_term<Machine, Format>(move, term, at);
      if (term == 0) {
        total = next;
      } else if constexpr (WidePacks<Format>::ratio > 1) {
        total.template absorb<TUTTI_SUM>(next);
      } else {
        total.absorb(move.op, next);
      }
    }
    write_result<Machine, Format>(move, at, total);
  }
}

template <class Machine, class T>
TUTTI_INLINE void combine_or_average(const Move& move, uint32_t first) {
  if (move.op == TUTTI_AVG) return combine_integers<Machine, ExactSum<T>>(move, first);
  combine_integers<Machine, Plain<T>>(move, first);
}

template <class Machine>
TUTTI_OUTLINE void combine_bits(const Move& move, uint32_t first) {
  const auto join_bits = [op = move.op](uint64_t a, uint64_t b) {
    return op == TUTTI_BAND ? a & b : op == TUTTI_BOR ? a | b : a ^ b;
  };
  for (uint32_t at = first; at < move.bytes; at += block_bytes) {
    Pack total = read<Machine>(move, move.sources[0], at, move.bytes);
    TUTTI_NO_UNROLL
    for (int term = 1; term < move.terms; ++term) {
      const Pack next = read<Machine>(move, move.sources[term], at, move.bytes);
      total = {join_bits(total.low, next.low), join_bits(total.high, next.high)};
    }
    write<Machine>(move, at, move.bytes, total);
  }
}

// Several loads are under way at once, or a block could not keep a link busy.
template <class Load, class Store>
TUTTI_INLINE void copy_packs(uint32_t first, uint32_t end, const Load& load, const Store& store) {
  constexpr uint32_t at_once = 4;
  for (uint32_t at = first; at < end; at += at_once * block_bytes) {
    Pack packs[at_once] = {};
    TUTTI_UNROLL
    for (uint32_t index = 0; index < at_once; ++index) {
      if (at + index * block_bytes < end) packs[index] = load(at + index * block_bytes);
    }
    TUTTI_UNROLL
    for (uint32_t index = 0; index < at_once; ++index) {
      if (at + index * block_bytes < end) store(at + index * block_bytes, packs[index]);
    }
  }
}

// `bytes` is the size of the block in the one source's own elements.
template <class Machine>
TUTTI_OUTLINE void copy(const Move& move, uint32_t first, uint32_t bytes) {
  copy_packs(
      first, bytes, [&](uint32_t at) { return read<Machine>(move, move.sources[0], at, bytes); },
      [&](uint32_t at, Pack pack) { write<Machine>(move, at, bytes, pack); });
}

// Sets every byte to 0, or every bit to 1. `threads` threads share the work.
template <class Machine>
TUTTI_OUTLINE void fill(Address to, uint64_t bytes, bool ones, uint32_t thread, uint32_t threads) {
  const uint64_t bits = ones ? ~uint64_t{0} : 0;
  for (uint64_t at = uint64_t{thread} * pack_bytes; at < bytes;
       at += uint64_t{threads} * pack_bytes) {
    store_pack<Machine>(to + at, bytes - at < pack_bytes ? bytes - at : pack_bytes, {bits, bits});
  }
}

// A sum of complex numbers is one of their parts.
template <class Machine>
TUTTI_INLINE void combine_as(tutti_dtype dtype, const Move& move, uint32_t first) {
  const bool adds = move.op == TUTTI_SUM || move.op == TUTTI_AVG;
  if (dtype == TUTTI_COMPLEX64 && adds) dtype = TUTTI_FLOAT32;
  if (dtype == TUTTI_COMPLEX128 && adds) dtype = TUTTI_FLOAT64;
  if (move.op >= TUTTI_BAND) return combine_bits<Machine>(move, first);
  // clang-format off
  switch (dtype) {
    case TUTTI_BOOL:        return combine_integers<Machine, Bool>(move, first);
    case TUTTI_INT8:        return combine_or_average<Machine, int8_t>(move, first);
    case TUTTI_INT16:       return combine_or_average<Machine, int16_t>(move, first);
    case TUTTI_INT32:       return combine_or_average<Machine, int32_t>(move, first);
    case TUTTI_INT64:       return combine_or_average<Machine, int64_t>(move, first);
    case TUTTI_UINT8:       return combine_or_average<Machine, uint8_t>(move, first);
    case TUTTI_UINT16:      return combine_or_average<Machine, uint16_t>(move, first);
    case TUTTI_UINT32:      return combine_or_average<Machine, uint32_t>(move, first);
    case TUTTI_UINT64:      return combine_or_average<Machine, uint64_t>(move, first);
    case TUTTI_FLOAT16:     return combine<Machine, Float16>(move, first);
    case TUTTI_FLOAT32:     return combine<Machine, Plain<float>>(move, first);
    case TUTTI_FLOAT64:     return combine<Machine, Plain<double>>(move, first);
    case TUTTI_BFLOAT16:    return combine<Machine, Bfloat16>(move, first);
    case TUTTI_FLOAT8_E4M3: return combine<Machine, E4m3>(move, first);
    case TUTTI_FLOAT8_E5M2: return combine<Machine, E5m2>(move, first);
    case TUTTI_COMPLEX64:   return combine<Machine, Plain<Complex<float>>>(move, first);
    case TUTTI_COMPLEX128:  return combine<Machine, Plain<Complex<double>>>(move, first);
  }
  // clang-format on
}

TUTTI_INLINE tutti_op op_for_bools(tutti_op op) {
  if (op == TUTTI_BXOR) return TUTTI_SUM;
  return op == TUTTI_PROD || op == TUTTI_MIN || op == TUTTI_BAND ? TUTTI_MIN : TUTTI_MAX;
}

}  // namespace tutti::cuda
