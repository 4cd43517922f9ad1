// The kernel of a batch of sends and receives. It moves each one's chunks between the caller's
// buffer and the queue that the host has given it. It never waits for one transfer while another
// could move. kernel.hpp says what a Machine is.
#pragma once

#include <cstddef>

#include "transports/cuda_ipc/move.hpp"

namespace tutti::cuda {

// A block's share of one transfer: every `blocks()`th chunk.
struct TransferShare {
  // Block 0 of a receive is `closing` until the other blocks have ended. If any has given up, it
  // then poisons the buffer, which no other block can write to any more.
  enum Stage : uint8_t { unrouted, waiting, ready, giving_up, closing, closed, ended };

  Address data;
  uint64_t bytes;
  Route route;
  uint64_t chunk;
  bool sends;
  Stage stage;
  bool has_given_up;
};

struct TransferShared {
  TransferShare shares[max_transfers];
};

// Thread t looks after transfer t, and all threads copy.
template <class Machine>
class TransferKernel {
 public:
  TUTTI_INLINE TransferKernel(Machine& machine, TransferShared& shared,
                              const TransferLaunch& launch)
      : machine_(machine), shares_(shared.shares), launch_(launch) {}

  TUTTI_INLINE void run() {
    constexpr uint32_t spins_between_looks = 16;
    machine_.each([&](int thread) {
      if (thread == 0 && machine_.block() == 0) close_gate();
      if (is_used(thread)) shares_[thread].stage = TransferShare::unrouted;
    });
    for (uint32_t spins = 0;; ++spins) {
      const bool looks = spins % spins_between_looks == 0;
      if (machine_.any([&](int thread) { return is_used(thread) && poll(thread, looks); })) {
        machine_.each([&](int thread) {
          for (uint32_t index = 0; index < launch_.count; ++index) move(shares_[index], thread);
        });
        machine_.each([&](int thread) {
          if (is_used(thread)) hand_over(thread);
        });
      } else {
        Machine::pause();
      }
      const auto goes_on = [&](int thread) {
        return is_used(thread) && shares_[thread].stage != TransferShare::ended;
      };
      if (!machine_.any(goes_on)) return;
    }
  }

 private:
  [[nodiscard]] TUTTI_INLINE bool is_used(int thread) const {
    return uint32_t(thread) < launch_.count;
  }
  [[nodiscard]] TUTTI_INLINE Address cell(int index) const {
    return launch_.cells + index * sizeof(TransferCell);
  }
  static TUTTI_INLINE uint64_t offset_of(const TransferShare& share) {
    return share.chunk * share.route.slot_bytes;
  }
  static TUTTI_INLINE Address word_of(const TransferShare& share, bool filled) {
    return share.route.queue +
           (filled ? offsetof(TransferWords, filled) : offsetof(TransferWords, emptied)) +
           share.chunk % transfer_slots * sizeof(uint64_t);
  }

  // For the next replay. The host sets `stop` and then `go`, and this does the reverse.
  TUTTI_INLINE void close_gate() const {
    const Address go = launch_.gate + offsetof(TransferGate, go);
    Machine::post(go, uint32_t{0});
    Machine::fence();
    if (Machine::acquire(launch_.stop) != 0) Machine::post(go, uint32_t{1});
  }

  // Returns whether the transfer has work for the block. With `looks`, it asks the host too.
  TUTTI_INLINE bool poll(int index, bool looks) const {
    TransferShare& share = shares_[index];
    if (share.stage == TransferShare::ended) return false;
    if (share.stage == TransferShare::closing) return close(index);
    if (share.stage == TransferShare::waiting) {
      const uint64_t wanted = share.route.nonce + share.chunk - (share.sends ? transfer_slots : 0);
      const Address word = word_of(share, !share.sends);
      if (offset_of(share) >= share.bytes || (share.sends && share.chunk < transfer_slots)) {
        share.stage = TransferShare::ready;
      } else if (Machine::template peek<uint64_t>(word) == wanted) {
        Machine::acquire(word);
        share.stage = TransferShare::ready;
      }
    }
    if (share.stage == TransferShare::ready || !looks) return share.stage == TransferShare::ready;

    // After a stop the cell may still hold the route of an earlier replay.
    const bool is_stopped = Machine::acquire(launch_.stop) != 0;
    const uint32_t stage = Machine::acquire(cell(index) + offsetof(TransferCell, stage));
    const bool gives_up = is_stopped || stage == TransferCell::refused;
    if (share.stage == TransferShare::unrouted && (gives_up || stage == TransferCell::routed)) {
      const TransferCell& its = *Machine::template array<TransferCell>(cell(index), 1);
      share = {its.data,         its.bytes,      gives_up ? Route() : its.route,
               machine_.block(), its.sends != 0, TransferShare::waiting};
    }
    if (gives_up) share.stage = TransferShare::giving_up;
    return gives_up;
  }

  [[nodiscard]] TUTTI_INLINE Address outcome_of(int index, uint32_t block) const {
    return cell(index) + offsetof(TransferCell, outcomes) + block * sizeof(uint32_t);
  }

  TUTTI_INLINE bool close(int index) const {
    TransferShare& share = shares_[index];
    for (uint32_t block = 1; block < machine_.blocks(); ++block) {
      const uint32_t outcome = Machine::acquire(outcome_of(index, block));
      if (outcome == TransferCell::running) return false;
      share.has_given_up |= outcome == TransferCell::given_up;
    }
    share.stage = TransferShare::closed;
    return true;
  }

  static TUTTI_INLINE void move(const TransferShare& share, int thread) {
    if (share.stage == TransferShare::closed && share.has_given_up) {
      fill<Machine>(share.data, share.bytes, true, thread, block_threads);
    }
    if (share.stage != TransferShare::ready || offset_of(share) >= share.bytes) return;
    const uint64_t left = share.bytes - offset_of(share);
    const uint32_t bytes = left < share.route.slot_bytes ? left : share.route.slot_bytes;
    const Address own = share.data + offset_of(share);
    const Address slot = share.route.queue + sizeof(TransferWords) +
                         share.chunk % transfer_slots * share.route.slot_bytes;
    const Address from = share.sends ? own : slot, to = share.sends ? slot : own;
    copy_packs(
        thread * pack_bytes, bytes,
        [&](uint32_t at) { return load_pack<Machine>(from + at, bytes - at); },
        [&](uint32_t at, Pack pack) { store_pack<Machine>(to + at, bytes - at, pack); });
  }

  TUTTI_INLINE void hand_over(int index) const {
    TransferShare& share = shares_[index];
    const TransferShare::Stage stage = share.stage;
    const bool is_ready = stage == TransferShare::ready;
    if (!is_ready && stage != TransferShare::giving_up && stage != TransferShare::closed) return;
    share.has_given_up |= stage == TransferShare::giving_up;
    if (is_ready && offset_of(share) < share.bytes) {
      if (share.sends) Machine::fence();
      Machine::post(word_of(share, share.sends), share.route.nonce + share.chunk);
      share.chunk += machine_.blocks();
      share.stage = TransferShare::waiting;
      if (offset_of(share) < share.bytes) return;
    }
    if (stage != TransferShare::closed && !share.sends && machine_.block() == 0) {
      share.stage = TransferShare::closing;
      return;
    }
    share.stage = TransferShare::ended;
    Machine::fence();
    Machine::post(outcome_of(index, machine_.block()),
                  uint32_t{share.has_given_up ? TransferCell::given_up : TransferCell::done});
  }

  Machine& machine_;
  TransferShare* const shares_;
  const TransferLaunch& launch_;
};

}  // namespace tutti::cuda
