// Finds out why a wait does not end, and which rank is to blame. One thread at a time uses it.
//
// A rank pings only the peers that it waits for. Every rank in a chain of waits does so, and
// failures spread, so a dead or silent rank, or one in another call, is found wherever it is.
#pragma once

#include "lib/control/endpoint.hpp"

namespace tutti {

class Watchdog {
 public:
  struct Loss {
    std::string how;
    // A silent peer may be alive beyond a network partition, so it counts against a quorum.
    bool is_silent;
  };

  // `traffic` says which of the peers' histories and collective waits are meant.
  explicit Watchdog(Endpoint& endpoint, Traffic traffic = Traffic::collective)
      : endpoint_(endpoint), context_(endpoint.context), traffic_(traffic) {}

  // Never blocks. It keeps pinging a peer that has sent nothing since `since`, and says how the
  // peer was lost once it knows. If `linked`, a dead peer's data may still be on the way.
  std::optional<Loss> check(int peer, double since, bool linked);
  // The peer's answer to the last such ping, if that was sent after `since`.
  [[nodiscard]] const Report* last_report(int peer, double since) const;

  // The rest ping, and block for a moment. If an answer shows an earlier failure, the communicator
  // has failed with that cause by the time that they return.

  // Whether the peer is known to have ended, or to have destroyed the communicator.
  bool is_gone(int peer) { return ask(peer).is_gone(); }
  // `during` is such as "call 17, barrier()". `how` is from `check`, or empty for a closed link.
  Failure lost(int peer, std::string_view during, std::string how = "");
  // For a message with the wrong signature. `suspicion` serves if the histories show no more.
  Failure differs(int peer, const std::string& suspicion);
  // Follows the waits from `peer`, and says what the rank at their end is doing.
  Blame find_straggler(int peer);
  // If this rank's blocking wait leads into a deadlock, "; " and its description. Else empty.
  std::string find_deadlock(bool only_unmatched = false);
  // Names the first of the peers that does not answer.
  Blame find_silent(std::span<const int> peers);

 private:
  RpcResult ask(int peer, double timeout = 2) { return endpoint_.ping_and_wait(peer, timeout); }
  [[nodiscard]] Blame no_answer(int peer, const RpcResult& result) const;
  void seek_cause(int peer);
  void warn_if_silent(int peer, const Ping& ping);

  Endpoint& endpoint_;
  Context& context_;
  const Traffic traffic_;
  std::map<int, std::shared_ptr<const Ping>> pings_;
  std::map<int, std::shared_ptr<const Ping>> answered_;
  std::map<int, double> warned_of_;  // When the last ping that was logged as unanswered was sent.
};

}  // namespace tutti
