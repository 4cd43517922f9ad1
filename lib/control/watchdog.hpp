// Finds out why a wait does not end, and whom to name for it. Each lane has one, which whoever
// drives the lane uses.
//
// A rank watches only the peers that it waits for. Every rank in a chain of waits does so, and the
// failure spreads, so the dead, the silent and the ones in another call are found wherever they
// are.
#pragma once

#include <map>
#include <memory>
#include <optional>

#include "lib/control/endpoint.hpp"

namespace tutti {

// In these, `during` is what this rank is doing, such as "call 17, barrier()".
class Watchdog {
 public:
  struct Loss {
    std::string how;
    // A silent peer may be alive beyond a cut, so it counts against those who go on without it.
    bool is_silent;
  };

  explicit Watchdog(Member& member) : member_(member) {}

  // Never waits. It keeps asking a peer that has sent nothing since `since`, and tells how it was
  // lost once it knows. If `linked`, a dead peer's data may still be on the way.
  std::optional<Loss> check(int peer, double since, bool linked);

  // What the peer answered when `check` last asked it, if it did so after `since`.
  [[nodiscard]] const Report* last_report(int peer, double since) const;

  // These ask, and wait a moment for the answer. If that shows an earlier cause, the communicator
  // has failed with it by the time that they return.

  // Whether the peer is known to have ended, or to have destroyed the communicator.
  bool is_gone(int peer);
  // `how` is from `check`, or empty if the peer's link has closed.
  Failure lost(int peer, std::string_view during, std::string how = "");
  // The peer's message has the wrong signature.
  Failure differs(int peer, const std::string& suspicion);
  // Follows the waits from `peer`, and says what the rank at their end is doing.
  std::string find_straggler(int peer);
  // If this rank's blocking wait leads into a deadlock, "; " and its description. Else empty.
  std::string find_deadlock(bool only_unmatched = false);
  // Says which of the peers is the first that keeps silent.
  std::string find_silent(std::span<const int> peers);

 private:
  struct Ping {
    double asked_at = 0;
    std::atomic<bool> over = false;  // Set after the outcome.
    RpcResult outcome;
  };

  void seek_cause(int peer);

  Member& member_;
  std::map<int, std::shared_ptr<Ping>> pings_;
  std::map<int, std::shared_ptr<Ping>> answered_;
};

}  // namespace tutti
