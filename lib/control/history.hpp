// A rank's recent collective calls. They give each message its signature, and let two ranks find
// the first call on which they differ.
#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <optional>
#include <string>

#include <vector>

#include "algorithms/call.hpp"

namespace tutti {

// Each kind has a lane and links of its own, so that none waits for another. Collectives on host
// memory and on a GPU each have a history.
enum class Traffic : uint8_t { collective, point_to_point, gpu };

// Such as "allreduce(1024 x float32, sum)".
std::string describe(const Call& call, std::string_view label);

// A run of equal calls. Calls are numbered from 1.
struct CallRun {
  uint64_t first = 0;
  uint64_t chain = 0;  // A hash of this run and of all before it.
  Call call;
  std::string label;

  auto fields() { return std::tie(first, chain, call, label); }
};

// A copy of a rank's history.
struct HistorySnapshot {
  uint64_t calls = 0;
  bool in_call = false;
  std::vector<CallRun> runs;
  bool is_on_gpu = false;

  // Null if the call is forgotten or yet to come.
  [[nodiscard]] const CallRun* at(uint64_t number) const;
  // Such as "call 17", or "CUDA call 17".
  [[nodiscard]] std::string name_of(uint64_t number) const;
  // Such as "call 17, allreduce(1024 x float32, sum)".
  [[nodiscard]] std::string last_call() const;
  auto fields() { return std::tie(calls, in_call, runs, is_on_gpu); }
};

// Describes the first call that both ranks have made and that differs.
std::optional<std::string> find_difference(int rank, const HistorySnapshot& history, int other_rank,
                                           const HistorySnapshot& other);

// One thread at a time enters calls, and any thread may take a snapshot.
class History {
 public:
  static constexpr size_t max_runs = 128;

  explicit History(Traffic traffic) : is_on_gpu_(traffic == Traffic::gpu) {}
  // Returns the call's signature, which differs between two ranks if this or any earlier call did.
  // A repeated call takes no lock.
  uint64_t begin(const Call& call, std::string_view label) {
    if (call != latest_) [[unlikely]] {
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

  // The next call follows `calls` others, whatever they were, and so has the same signature on all
  // ranks that do this.
  void restart(uint64_t calls, uint64_t chain);
  // For calls that a kernel numbers and signs: adds their latest runs, which follow the known ones
  // unless `has_gap`. `progress` counts the beginnings and ends of calls.
  void follow(std::span<const CallRun> runs, bool has_gap, uint64_t progress);

  [[nodiscard]] uint64_t progress() const { return progress_.load(std::memory_order_relaxed); }
  [[nodiscard]] HistorySnapshot snapshot() const;

 private:
  struct Entry {
    uint64_t first;
    uint64_t chain;
    Call call;
    uint8_t label_size;
    std::array<char, TUTTI_LABEL_MAX> label;
  };

  void start_run(const Call& call, std::string_view label, uint64_t chain);

  void add_entry(uint64_t first, uint64_t chain, const Call& call, std::string_view label);

  static constexpr Call no_call{.root = -1};

  const bool is_on_gpu_;
  Call latest_ = no_call;
  uint64_t chain_ = 0;
  uint64_t calls_ = 0;
  // Counts beginnings and ends. It is read under the mutex, so it never runs ahead of the entries.
  std::atomic<uint64_t> progress_ = 0;
  mutable std::mutex mutex_;
  uint64_t runs_ = 0;
  std::array<Entry, max_runs> entries_{};
};

}  // namespace tutti
