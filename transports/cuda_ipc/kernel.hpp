// The body of the one kernel. It is written against a `Machine`, which is one block of threads and
// its view of memory, so that the tests can run it on the host:
//
//   block(), blocks()            its place in the grid
//   each(f), any(f)              f(thread) on every thread, then a barrier; whether any gave true
//   load<T>(a), store(a, x)      plain accesses, naturally aligned
//   acquire(a), post(a, x)       an acquiring load and a relaxed store, at the scope of the system
//   fence(), count(a)            a full fence at that scope; an atomic increment
//   pause()                      in a spin
#pragma once

#include <cstddef>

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

// What the threads of a block share. One of them fills it, and a barrier follows.
struct Shared {
  Address sources[max_circle];
  Address destinations[2];
  uint32_t bytes;
  int terms;
  int scaled;  // The term to which the factor applies, or -1.
  tutti_op op;
  int32_t divisor;
  double factor;
  Verdict verdicts[max_circle];
  uint64_t counts[max_circle];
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

template <class Machine>
TUTTI_INLINE Pack load_pack(const Shared& move, int term, uint32_t at) {
  const Address from = move.sources[term] + at;
  const bool whole = from % pack_bytes == 0 && move.bytes - at >= pack_bytes;
  return whole ? Machine::template load<Pack>(from) : load_pieces<Machine>(from, move.bytes - at);
}

template <class Machine>
TUTTI_INLINE void store_pack(const Shared& move, uint32_t at, Pack pack) {
  TUTTI_NO_UNROLL
  for (const Address destination : move.destinations) {
    if (destination == 0) continue;
    if (destination % pack_bytes == 0 && move.bytes - at >= pack_bytes) {
      Machine::store(destination + at, pack);
    } else {
      store_pieces<Machine>(destination + at, move.bytes - at, pack);
    }
  }
}

// The elements of a pack, decoded.
template <class Format>
struct Lanes {
  using Stored = typename Format::Stored;
  using Value = typename Format::Value;
  static constexpr int width = pack_bytes / sizeof(Stored);
  struct Codes {
    Stored lane[width];
  };

  static TUTTI_INLINE Lanes decode(Pack pack) {
    const auto codes = bits_as<Codes>(pack);
    Lanes lanes;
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
  TUTTI_INLINE void absorb(const Lanes& other) {
    TUTTI_UNROLL
    for (int i = 0; i < width; ++i) lane[i] = join<Op>(lane[i], other.lane[i]);
  }

  // Every thread takes the same branch, which costs nothing beside the loads.
  TUTTI_INLINE void absorb(tutti_op op, const Lanes& other) {
    if (op == TUTTI_SUM || op == TUTTI_AVG) return absorb<TUTTI_SUM>(other);
    if (op == TUTTI_PROD) return absorb<TUTTI_PROD>(other);
    if (op == TUTTI_MIN) return absorb<TUTTI_MIN>(other);
    absorb<TUTTI_MAX>(other);
  }

  Value lane[width];
};

template <class Format>
TUTTI_OUTLINE Pack scaled(Pack pack, double factor) {
  auto lanes = Lanes<Format>::decode(pack);
  TUTTI_UNROLL
  for (auto& value : lanes.lane) value *= static_cast<typename Format::Value>(factor);
  return lanes.encode(true);
}

template <class Format>
TUTTI_INLINE Lanes<Format> term_of(const Shared& move, int term, Pack pack) {
  if constexpr (std::is_floating_point_v<typename Format::Value>) {
    if (term == move.scaled) pack = scaled<Format>(pack, move.factor);
  }
  return Lanes<Format>::decode(pack);
}

// These do one thread's part of a move: the packs at `first`, `first + stride` and so on.

// The sums are wide enough to be exact. The move must hold the terms of all ranks.
template <class Machine, class T>
TUTTI_OUTLINE void average_integers(const Shared& move, uint32_t first, uint32_t stride) {
  using Sum = std::conditional_t<sizeof(T) == 8, __int128_t,
                                 std::conditional_t<sizeof(T) == 4, int64_t, int32_t>>;
  using Integers = Lanes<Plain<T>>;
  for (uint32_t at = first; at < move.bytes; at += stride) {
    Sum sums[Integers::width] = {};
    TUTTI_NO_UNROLL
    for (int term = 0; term < move.terms; ++term) {
      const Integers next = Integers::decode(load_pack<Machine>(move, term, at));
      TUTTI_UNROLL
      for (int i = 0; i < Integers::width; ++i) sums[i] += next.lane[i];
    }
    Integers means;
    TUTTI_UNROLL
    for (int i = 0; i < Integers::width; ++i) {
      means.lane[i] = static_cast<T>(quotient<Sum>(sums[i], move.divisor));
    }
    store_pack<Machine>(move, at, means.encode(false));
  }
}

// Terms join in pairs, pairs in fours, and the fours last, which is S(0, n) for up to eight.
template <class Machine, class Format>
TUTTI_OUTLINE void combine(const Shared& move, uint32_t first, uint32_t stride) {
  static_assert(max_circle <= 8);
  const tutti_op op = move.op;
  using Value = typename Format::Value;
  if constexpr (std::is_integral_v<Value>) {
    if (op == TUTTI_AVG) return average_integers<Machine, Value>(move, first, stride);
  }
  for (uint32_t at = first; at < move.bytes; at += stride) {
    Lanes<Format> total{};
    Lanes<Format> four{};
    TUTTI_NO_UNROLL
    for (int term = 0; term < move.terms; term += 2) {
      const bool has_second = term + 1 < move.terms;
      const Pack left = load_pack<Machine>(move, term, at);
      const Pack right = has_second ? load_pack<Machine>(move, term + 1, at) : left;
      Lanes<Format> pair = term_of<Format>(move, term, left);
      if (has_second) pair.absorb(op, term_of<Format>(move, term + 1, right));
      if (term == 4) total = four;
      if (term % 4 == 0) four = pair;
      if (term % 4 != 0) four.absorb(op, pair);
    }
    if (move.terms > 4) total.absorb(op, four);
    if (move.terms <= 4) total = four;
    if constexpr (!std::is_integral_v<Value>) {
      if (move.divisor != 1) {
        TUTTI_UNROLL
        for (auto& value : total.lane) value = mean_of(value, move.divisor);
      }
    }
    store_pack<Machine>(move, at, total.encode(op != TUTTI_MIN && op != TUTTI_MAX));
  }
}

template <class Machine>
TUTTI_OUTLINE void combine_bits(const Shared& move, uint32_t first, uint32_t stride) {
  const auto join_bits = [op = move.op](uint64_t a, uint64_t b) {
    return op == TUTTI_BAND ? a & b : op == TUTTI_BOR ? a | b : a ^ b;
  };
  for (uint32_t at = first; at < move.bytes; at += stride) {
    Pack total = load_pack<Machine>(move, 0, at);
    TUTTI_NO_UNROLL
    for (int term = 1; term < move.terms; ++term) {
      const Pack next = load_pack<Machine>(move, term, at);
      total = {join_bits(total.low, next.low), join_bits(total.high, next.high)};
    }
    store_pack<Machine>(move, at, total);
  }
}

// Two loads are under way at once, as in `combine`.
template <class Machine>
TUTTI_OUTLINE void copy(const Shared& move, uint32_t first, uint32_t stride) {
  for (uint32_t at = first; at < move.bytes; at += 2 * stride) {
    const bool has_second = at + stride < move.bytes;
    const Pack left = load_pack<Machine>(move, 0, at);
    const Pack right = has_second ? load_pack<Machine>(move, 0, at + stride) : left;
    store_pack<Machine>(move, at, left);
    if (has_second) store_pack<Machine>(move, at + stride, right);
  }
}

// A sum of complex numbers is one of their parts.
template <class Machine>
TUTTI_INLINE void combine_as(tutti_dtype dtype, const Shared& move, uint32_t at, uint32_t stride) {
  const bool adds = move.op == TUTTI_SUM || move.op == TUTTI_AVG;
  if (dtype == TUTTI_COMPLEX64 && adds) dtype = TUTTI_FLOAT32;
  if (dtype == TUTTI_COMPLEX128 && adds) dtype = TUTTI_FLOAT64;
  if (move.op >= TUTTI_BAND) return combine_bits<Machine>(move, at, stride);
  // clang-format off
  switch (dtype) {
    case TUTTI_BOOL:        return combine<Machine, Bool>(move, at, stride);
    case TUTTI_INT8:        return combine<Machine, Plain<int8_t>>(move, at, stride);
    case TUTTI_INT16:       return combine<Machine, Plain<int16_t>>(move, at, stride);
    case TUTTI_INT32:       return combine<Machine, Plain<int32_t>>(move, at, stride);
    case TUTTI_INT64:       return combine<Machine, Plain<int64_t>>(move, at, stride);
    case TUTTI_UINT8:       return combine<Machine, Plain<uint8_t>>(move, at, stride);
    case TUTTI_UINT16:      return combine<Machine, Plain<uint16_t>>(move, at, stride);
    case TUTTI_UINT32:      return combine<Machine, Plain<uint32_t>>(move, at, stride);
    case TUTTI_UINT64:      return combine<Machine, Plain<uint64_t>>(move, at, stride);
    case TUTTI_FLOAT16:     return combine<Machine, Float16>(move, at, stride);
    case TUTTI_FLOAT32:     return combine<Machine, Plain<float>>(move, at, stride);
    case TUTTI_FLOAT64:     return combine<Machine, Plain<double>>(move, at, stride);
    case TUTTI_BFLOAT16:    return combine<Machine, Bfloat16>(move, at, stride);
    case TUTTI_FLOAT8_E4M3: return combine<Machine, E4m3>(move, at, stride);
    case TUTTI_FLOAT8_E5M2: return combine<Machine, E5m2>(move, at, stride);
    case TUTTI_COMPLEX64:   return combine<Machine, Plain<Complex<float>>>(move, at, stride);
    case TUTTI_COMPLEX128:  return combine<Machine, Plain<Complex<double>>>(move, at, stride);
  }
  // clang-format on
}

TUTTI_INLINE tutti_op op_for_bools(tutti_op op) {
  if (op == TUTTI_BXOR) return TUTTI_SUM;
  return op == TUTTI_PROD || op == TUTTI_MIN || op == TUTTI_BAND ? TUTTI_MIN : TUTTI_MAX;
}

// One block's part in a launch.
template <class Machine>
class Kernel {
 public:
  TUTTI_INLINE Kernel(Machine& machine, Shared& shared, const Launch& launch)
      : machine_(machine), shared_(shared), launch_(launch), state_(launch.areas[launch.rank]) {}

  // After a failure a launch only reports, so that the stream drains.
  TUTTI_INLINE void run() {
    bool sound = !first_thread_finds([&] {
      if (launch_.doubts && is_aborted()) return true;
      return Machine::template load<uint32_t>(state_ + offsetof(State, failed)) != 0;
    });
    TUTTI_NO_UNROLL
    for (int index = 0; index <= launch_.all_moves; ++index) {
      const bool alone = index >= launch_.shared_moves;
      if (index == launch_.shared_moves) {
        if (machine_.blocks() > 1 && !first_thread_finds([&] { return is_last(); })) return;
        sound = meet();
      }
      if (!sound || index == launch_.all_moves) continue;
      make(launch_.moves[index], alone ? 0 : machine_.block(), alone ? 1 : machine_.blocks());
    }
    machine_.each([&](int thread) {
      if (thread != 0 || launch_.report_to == 0) return;
      Machine::fence();
      Machine::post(launch_.report_to, launch_.report);
    });
  }

 private:
  template <class Question>
  TUTTI_INLINE bool first_thread_finds(const Question& question) {
    return machine_.any([&](int thread) { return thread == 0 && question(); });
  }

  [[nodiscard]] TUTTI_INLINE Address seat(int rank) const {
    return launch_.seats + rank * sizeof(Seat);
  }
  [[nodiscard]] TUTTI_INLINE Address inbox(int rank, int from) const {
    return launch_.areas[rank] + offsetof(State, inboxes) + from * sizeof(Inbox);
  }
  [[nodiscard]] TUTTI_INLINE Address met(int peer) const {
    return state_ + offsetof(State, met) + peer * sizeof(uint32_t);
  }
  [[nodiscard]] TUTTI_INLINE Address lent(int peer, int audience) const {
    return state_ + offsetof(State, lent) + (2 * peer + audience) * sizeof(Address);
  }
  [[nodiscard]] TUTTI_INLINE Address slot(int rank, uint32_t phase, int index) const {
    return launch_.areas[rank] + state_bytes + phase % 2 * launch_.half_bytes +
           index * launch_.slot_bytes;
  }
  [[nodiscard]] TUTTI_INLINE bool meets(int peer) const {
    return peer < max_circle && (launch_.meeting.peers >> peer & 1) != 0;
  }
  // A read across the bus.
  [[nodiscard]] TUTTI_INLINE bool is_aborted() const {
    return Machine::acquire(seat(launch_.rank) + offsetof(Seat, aborted)) != 0;
  }

  TUTTI_INLINE void resolve(const Move& move) {
    const auto phase = Machine::template load<uint32_t>(state_ + offsetof(State, phase));
    shared_.terms = 0;
    shared_.scaled = -1;
    TUTTI_NO_UNROLL
    for (int rank = 0; rank < max_circle; ++rank) {
      if ((move.sources >> rank & 1) == 0) continue;
      Address source = move.own;
      if (rank != launch_.rank) {
        source = Machine::template load<Address>(lent(rank, move.audience));
        if (source == 0) source = slot(rank, phase - 1, move.audience == all ? rank : launch_.rank);
      } else if (move.scales) {
        shared_.scaled = shared_.terms;
      }
      shared_.sources[shared_.terms++] = source;
    }
    shared_.destinations[0] = move.to;
    shared_.destinations[1] = move.slot < 0 ? 0 : slot(launch_.rank, phase, move.slot);
    shared_.bytes = move.bytes;
    shared_.op = launch_.dtype == TUTTI_BOOL ? op_for_bools(launch_.op) : launch_.op;
    shared_.divisor = move.divides ? launch_.divisor : 1;
    shared_.factor = launch_.factor;
  }

  TUTTI_INLINE void make(const Move& move, uint32_t block, uint32_t blocks) {
    machine_.each([&](int thread) {
      if (thread == 0) resolve(move);
    });
    machine_.each([&](int thread) {
      const uint32_t first = (block * block_threads + thread) * pack_bytes;
      const uint32_t stride = blocks * block_threads * pack_bytes;
      if (first >= move.bytes) return;
      if (!move.combines) return copy<Machine>(shared_, first, stride);
      combine_as<Machine>(launch_.dtype, shared_, first, stride);
    });
  }

  // The first fence puts the block's moves before its count, and the second puts the other blocks'
  // before all that the last one does next.
  TUTTI_INLINE bool is_last() {
    Machine::fence();
    const Address arrived = state_ + offsetof(State, arrived);
    if (Machine::count(arrived) + 1 < machine_.blocks()) return false;
    Machine::post(arrived, uint32_t{0});
    Machine::fence();
    return true;
  }

  // Returns whether all is well. Thread p deals with peer p.
  TUTTI_INLINE bool meet() {
    const Address failed = state_ + offsetof(State, failed);
    if (first_thread_finds([&] { return Machine::template load<uint32_t>(failed) != 0; })) {
      return false;
    }
    // The abort never ends, so if any block has skipped its moves for it, this one sees it too.
    const bool aborted = launch_.doubts && first_thread_finds([&] { return is_aborted(); });
    if (launch_.signals && !aborted) {
      machine_.each([&](int peer) {
        if (peer == launch_.rank) {
          Machine::post(seat(peer) + offsetof(Seat, reached), launch_.ticket);
        }
        if (meets(peer)) signal(peer);
      });
    }
    if (!launch_.awaits && !aborted) return true;
    const bool sound = !machine_.any([&](int peer) {
      if (peer >= max_circle) return false;
      shared_.verdicts[peer] = aborted       ? Verdict::aborted
                               : meets(peer) ? await(peer)
                                             : Verdict::met;
      return shared_.verdicts[peer] != Verdict::met;
    });
    machine_.each([&](int thread) {
      if (thread != 0) return;
      if (!sound) return give_up();
      const Address phase = state_ + offsetof(State, phase);
      Machine::store(phase, Machine::template load<uint32_t>(phase) + 1);
    });
    return sound;
  }

  // The fence puts this rank's writes before the peer's reads, and its reads of the peer's other
  // half before the peer's next writes there. It also puts its reads of what was lent before the
  // look at `withdrawn`.
  TUTTI_INLINE void signal(int peer) {
    const uint32_t number = Machine::template load<uint32_t>(met(peer)) + 1;
    Machine::store(met(peer), number);
    const Address box = inbox(peer, launch_.rank);
    const Meeting& meeting = launch_.meeting;
    const Address note = box + offsetof(Inbox, notes) + number % 2 * sizeof(Note);
    Machine::store(note, Pack{launch_.signature, meeting.sent[peer]});
    Machine::store(note + offsetof(Note, lent), Pack{meeting.lent[peer][0], meeting.lent[peer][1]});
    Machine::fence();
    Machine::post(box + offsetof(Inbox, meetings), number);
    if (!launch_.rings) return;
    Machine::fence();
    Machine::post(seat(peer) + offsetof(Seat, bells) + launch_.rank * sizeof number, number);
  }

  TUTTI_INLINE Verdict await(int peer) {
    constexpr uint32_t spins_between_looks = 64;
    const auto number = Machine::template load<uint32_t>(met(peer));
    const Address box = inbox(launch_.rank, peer);
    const auto has_come = [&] {
      const auto seen = Machine::acquire(box + offsetof(Inbox, meetings));
      return static_cast<int32_t>(seen - number) >= 0;
    };
    const auto has_withdrawn = [&] {
      return Machine::acquire(box + offsetof(Inbox, withdrawn)) != 0;
    };
    for (uint32_t spins = 1; !has_come(); ++spins) {
      Machine::pause();
      if (spins % spins_between_looks != 0) continue;
      if (is_aborted()) return Verdict::aborted;
      if (has_withdrawn()) return Verdict::withdrawn;
    }
    const Address note = box + offsetof(Inbox, notes) + number % 2 * sizeof(Note);
    const auto [signature, count] = Machine::template load<Pack>(note);
    shared_.counts[peer] = count;
    if (signature != launch_.signature) return Verdict::other_call;
    if (count != launch_.meeting.expected[peer]) return Verdict::other_count;
    Machine::store(lent(peer, 0), Machine::template load<Pack>(note + offsetof(Note, lent)));
    return has_withdrawn() ? Verdict::withdrawn : Verdict::met;
  }

  // The peers hear of it before anything later on the stream can change a buffer that was lent.
  TUTTI_INLINE void give_up() {
    uint32_t culprit = 0;
    TUTTI_NO_UNROLL
    for (int peer = 0; peer < max_circle; ++peer) {
      if (shared_.verdicts[peer] > shared_.verdicts[culprit]) culprit = peer;
      if (peer == launch_.rank || launch_.areas[peer] == 0) continue;
      Machine::post(inbox(peer, launch_.rank) + offsetof(Inbox, withdrawn), uint32_t{1});
    }
    const Verdict verdict = shared_.verdicts[culprit];
    const Address own = seat(launch_.rank);
    Machine::store(state_ + offsetof(State, failed), uint32_t{1});
    Machine::store(own + offsetof(Seat, culprit), culprit);
    Machine::store(own + offsetof(Seat, verdict), verdict);
    if (verdict == Verdict::other_count) {
      Machine::store(own + offsetof(Seat, found_count), shared_.counts[culprit]);
    }
    Machine::fence();
    Machine::post(own + offsetof(Seat, failed), launch_.ticket);
  }

  Machine& machine_;
  Shared& shared_;
  const Launch& launch_;
  const Address state_;
};

}  // namespace tutti::cuda
