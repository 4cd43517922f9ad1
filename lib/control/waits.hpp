// What a rank is waiting for, as it tells its peers and tutti-info, and the search for a deadlock.
#pragma once

#include <functional>
#include <list>
#include <map>

#include "lib/control/history.hpp"

namespace tutti {

struct Wait {
  enum class Kind : uint8_t { collective, send, receive, destroy, shrink, gpu_collective };

  Kind kind = Kind::collective;
  int32_t peer = 0;
  uint64_t tag = 0;
  bool blocks = false;  // A caller is blocked in this wait, so it is more than posted work.
  // A receive in destroy, whose peer is in destroy too and has nothing on its way.
  bool is_unmatched = false;
  double seconds = 0;
  std::string call;  // Such as "recv(1 x float32, from rank 1, tag 7)".

  auto fields() { return std::tie(kind, peer, tag, blocks, is_unmatched, seconds, call); }
};

constexpr Wait::Kind collective_kind(Traffic traffic) {
  return traffic == Traffic::gpu ? Wait::Kind::gpu_collective : Wait::Kind::collective;
}

// The most sends and receives that a report lists.
inline constexpr size_t max_reported_transfers = 4;

// This rank's waits, as its reports give them. The lanes write it, and any thread reads it.
class WaitList {
 public:
  WaitList(const History& host, const History& gpu) : histories_{&host, &gpu} {}

  // The peer for which a lane's current collective call is asleep, or -1.
  void set_collective(Traffic traffic, int peer, double since = 0, bool blocks = false);
  // The sends and receives that stand still, or else a destroy or a shrink.
  void set_others(std::vector<Wait> waits);
  [[nodiscard]] std::vector<Wait> list() const;
  // Report::envelopes for each peer, in destroy. It is 0 for a peer that is not in the map.
  void set_envelopes(std::map<int, int64_t> envelopes);
  [[nodiscard]] int64_t envelopes_to(int peer) const;

 private:
  const std::array<const History*, 2>
      histories_;  // This and `collectives_`: the host's, the GPU's.
  mutable std::mutex mutex_;
  // In these two, `seconds` is relative to the clock's zero: adding `now()` gives the true value.
  std::array<Wait, 2> collectives_{{{.peer = -1}, {.peer = -1}}};
  std::vector<Wait> others_;
  std::optional<std::map<int, int64_t>> envelopes_;
};

// The first wait that blocks a caller, if there is one.
std::optional<Wait> blocking_wait(std::span<const Wait> waits);

// Follows blocking waits from `rank`. If they lead into a cycle that no data on its way can end,
// describes the cycle.
std::optional<std::string> find_deadlock(int rank,
                                         const std::function<std::optional<Wait>(int)>& wait_of);

// Lists an init for tutti-info for as long as it lives, since an init has no communicator to ask.
class ListedInit {
 public:
  ListedInit();
  ListedInit(const ListedInit&) = delete;
  ListedInit& operator=(const ListedInit&) = delete;
  ~ListedInit();

  void describe(std::string text);
  // The descriptions of this process's inits.
  static std::vector<std::string> all();

 private:
  std::list<std::string>::iterator entry_;
};

}  // namespace tutti
