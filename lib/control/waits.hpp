// What a rank is waiting for, as it tells its peers and tutti-info, and the search for a deadlock.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <vector>

namespace tutti {

// A wait is logged, once, when it has lasted this long.
inline constexpr double long_wait_seconds = 30;

struct Wait {
  enum class Kind : uint8_t { collective, send, receive, destroy, shrink };

  Kind kind = Kind::collective;
  int32_t peer = 0;
  uint64_t tag = 0;
  bool blocks = false;  // A caller sleeps until it ends, so it is more than posted work.
  // A receive in destroy, whose peer is in destroy too and has nothing on its way.
  bool is_unmatched = false;
  double seconds = 0;
  std::string call;  // Such as "recv(1 x float32, from rank 1, tag 7)".

  auto fields() { return std::tie(kind, peer, tag, blocks, is_unmatched, seconds, call); }
};

// The most sends and receives that a report lists.
inline constexpr size_t max_reported_transfers = 4;

// The first that blocks a caller, if there is one.
std::optional<Wait> blocking_wait(std::span<const Wait> waits);

// Follows blocking waits from `rank`. If they lead into a cycle that no data on its way can end,
// spells that out; otherwise returns nothing.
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
