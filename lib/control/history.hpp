// A rank's recent collective calls. They give each message its signature, and let two ranks find
// the first call on which they differ.
#pragma once

#include <tutti/tutti.h>

#include <array>
#include <atomic>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "algorithms/plan.hpp"
#include "lib/os/hash.hpp"

namespace tutti {

inline constexpr std::array<std::string_view, 9> collective_names{
    "barrier",   "allreduce", "reduce", "broadcast", "reduce_scatter",
    "allgather", "alltoall",  "gather", "scatter"};

constexpr bool is_rooted(Collective collective) {
  return collective == Collective::reduce || collective == Collective::broadcast ||
         collective == Collective::gather || collective == Collective::scatter;
}

// All that the ranks must agree on about a call.
struct Call {
  Collective collective = Collective::barrier;
  bool uneven = false;
  uint8_t dtype = TUTTI_UINT8;
  uint8_t op = TUTTI_SUM;
  int32_t root = 0;
  uint64_t count = 0;   // In an uneven form, the sum of the counts that every rank knows.
  uint64_t detail = 0;  // A hash of the label, and of those counts.

  // Only the two ends of a block know its count.
  [[nodiscard]] bool pairwise() const {
    return uneven && collective != Collective::allgather &&
           collective != Collective::reduce_scatter;
  }
  [[nodiscard]] uint64_t hash() const {
    const uint64_t kind = uint64_t(collective) | uint64_t(uneven) << 8 | dtype << 16 |
                          uint64_t(op) << 24 | uint64_t(root) << 32;
    return mix(mix(detail, kind), count);
  }
  bool operator==(const Call&) const = default;
  auto fields() { return std::tie(collective, uneven, dtype, op, root, count, detail); }
};

// Such as "allreduce(1024 x float32, sum)".
std::string describe(const Call& call, std::string_view label);

// A run of equal calls. Calls are numbered from 1.
struct CallRun {
  uint64_t first = 0;
  uint64_t chain = 0;  // A hash of this streak and of all before it.
  Call call;
  std::string label;

  auto fields() { return std::tie(first, chain, call, label); }
};

// A copy of a rank's history.
struct HistorySnapshot {
  uint64_t calls = 0;
  bool in_call = false;
  std::vector<CallRun> runs;

  // Null if the call is forgotten or yet to come.
  [[nodiscard]] const CallRun* at(uint64_t number) const;
  // Such as "call 17, allreduce(1024 x float32, sum)".
  [[nodiscard]] std::string last_call() const;
  auto fields() { return std::tie(calls, in_call, runs); }
};

// Spells out the first call that both ranks have made and that differs.
std::optional<std::string> find_difference(int rank, const HistorySnapshot& past, int other_rank,
                                           const HistorySnapshot& other);

// One thread at a time makes calls, and any may read.
class History {
 public:
  // Returns the call's signature, which differs between two ranks if this or any earlier call did.
  // A repeated call takes no lock.
  uint64_t begin(const Call& call, std::string_view label) {
    if (call != latest_ || calls_ == 0) [[unlikely]] {
      start_run(call, label, mix(chain_ + calls_, call.hash()));
    }
    progress_.store(2 * ++calls_ - 1, std::memory_order_relaxed);
    return chain_ + calls_ * 0x9e3779b97f4a7c15;
  }
  void end() { progress_.store(2 * calls_, std::memory_order_relaxed); }
  [[nodiscard]] uint64_t calls() const { return calls_; }
  [[nodiscard]] uint64_t chain() const { return chain_; }
  // For a rank that joins when the others have made `calls` calls, of which `call` was the last.
  void resume(uint64_t calls, uint64_t chain, const Call& call, std::string_view label);

  [[nodiscard]] HistorySnapshot past() const;

 private:
  struct Entry {
    uint64_t first;
    uint64_t chain;
    Call call;
    uint8_t label_size;
    std::array<char, TUTTI_LABEL_MAX> label;
  };

  void start_run(const Call& call, std::string_view label, uint64_t chain);

  Call latest_;
  uint64_t chain_ = 0;
  uint64_t calls_ = 0;
  // Counts beginnings and ends. It is read under the mutex, so never runs ahead of the entries.
  std::atomic<uint64_t> progress_ = 0;
  mutable std::mutex mutex_;
  uint64_t runs_ = 0;
  std::array<Entry, 128> entries_{};
};

}  // namespace tutti
