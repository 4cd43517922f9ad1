// The members of a communicator that survives. Each new view begins an epoch, and all the ranks
// that enter an epoch have the same view.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <tuple>
#include <vector>

#include "lib/control/history.hpp"

namespace tutti {

// Every message carries a view, and an agreement's leader talks to all members at once.
inline constexpr int max_surviving_ranks = 1024;

// One process in the role of one rank.
struct MemberId {
  int32_t rank = 0;
  uint64_t incarnation = 0;  // 0 for the rank's first process, and random for a replacement.

  auto operator<=>(const MemberId&) const = default;
  auto fields() { return std::tie(rank, incarnation); }
};

struct Replacement {
  MemberId id;
  std::vector<std::byte> card;

  bool operator==(const Replacement&) const = default;
  auto fields() { return std::tie(id, card); }
};

// How far a rank's collective calls have come.
struct Progress {
  uint64_t committed = 0;  // Every member holds the result of this call, and of all before it.
  // Whether that call admits replacements. They take over the three values that follow.
  bool admits = false;
  uint64_t chain = 0;
  uint32_t splits = 0;
  uint32_t shrinks = 0;
  uint64_t gpu_committed = 0;  // The same as `committed`, for the calls on CUDA memory.

  // The two kinds of calls advance independently.
  void catch_up_with(const Progress& other) {
    const uint64_t on_gpu = std::max(gpu_committed, other.gpu_committed);
    *this = std::max(*this, other);
    gpu_committed = on_gpu;
  }
  [[nodiscard]] uint64_t committed_in(Traffic traffic) const {
    return traffic == Traffic::gpu ? gpu_committed : committed;
  }
  auto operator<=>(const Progress&) const = default;
  auto fields() { return std::tie(committed, admits, chain, splits, shrinks, gpu_committed); }
};

struct View {
  uint32_t epoch = 0;
  std::vector<MemberId> members;  // Sorted by rank.
  Progress start;                 // The epoch begins with the call after this one.
  std::vector<Replacement> replacements;
  uint32_t admissions = 0;  // How many views have had replacements, this one included.

  static View first(int size) {
    View view;
    for (int rank = 0; rank < size; ++rank) view.members.push_back({rank});
    return view;
  }

  // Null if the rank is lost.
  [[nodiscard]] const MemberId* find(int rank) const {
    const auto found = std::ranges::lower_bound(members, rank, {}, &MemberId::rank);
    return found != members.end() && found->rank == rank ? &*found : nullptr;
  }
  [[nodiscard]] bool has(const MemberId& id) const {
    return find(id.rank) != nullptr && *find(id.rank) == id;
  }
  [[nodiscard]] std::vector<int> ranks() const {
    std::vector<int> ranks(members.size());
    std::ranges::transform(members, ranks.begin(), &MemberId::rank);
    return ranks;
  }
  bool operator==(const View&) const = default;
  auto fields() { return std::tie(epoch, members, start, replacements, admissions); }
};

// What every control message says about its sender.
struct SenderInfo {
  View view;
  uint64_t incarnation = 0;
  bool fenced = false;

  auto fields() { return std::tie(view, incarnation, fenced); }
};

}  // namespace tutti
