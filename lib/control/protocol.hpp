// What the service threads of a job say to each other: one request and one reply on a connection,
// which then closes or becomes part of a link.
#pragma once

#include <string>

#include "lib/control/history.hpp"
#include "lib/control/roster.hpp"
#include "lib/control/waits.hpp"
#include "lib/control/wire.hpp"
#include "lib/membership/agreement.hpp"

namespace tutti {

// Of everything that ranks send each other, on every transport.
inline constexpr uint32_t wire_version = 2;

// Each kind has links of its own, so that neither waits for the other.
enum class Traffic : uint8_t { collective, point_to_point };

enum class Purpose : uint8_t {
  link,      // Make this connection part of a link.
  exchange,  // Take my report, and give me yours and your vote on my motion.
  rosters,   // From tutti-info: which communicators does this process belong to?
  lifeline,  // Hold this connection for as long as you live.
  join,      // From a replacement, which knows only the door's key: tell me about the job.
  shrink,    // An exchange that a closed member answers too.
  fence,     // The communicator has been shrunk without you.
};

// What a rank says of itself.
struct Report {
  HistorySnapshot past;
  std::vector<Wait> waits;  // That of its collective call, if it has one, comes first.
  // In destroy, once it has no more to send: the envelopes that it has sent to the reader in all.
  int64_t envelopes = -1;
  bool leaving = false;
  tutti_status status = TUTTI_OK;
  std::string failure;
  int32_t blamed = -1;           // Failure::rank.
  int32_t given_up = -1;         // The rank whose silence the failure is due to.
  std::vector<int32_t> doubted;  // The ranks that may lie beyond a cut; see reachability.hpp.
  uint32_t shrinks = 0;

  // Null unless its collective call is asleep.
  [[nodiscard]] const Wait* collective_wait() const {
    return !waits.empty() && waits.front().kind == Wait::Kind::collective ? &waits.front()
                                                                          : nullptr;
  }
  auto fields() {
    return std::tie(past, waits, envelopes, leaving, status, failure, blamed, given_up, doubted,
                    shrinks);
  }
};

struct Request {
  Purpose purpose = Purpose::exchange;
  uint64_t communicator = 0;
  int32_t to = 0;
  int32_t from = -1;  // Or -1 for tutti-info.
  uint64_t nonce = 0;
  Traffic traffic = Traffic::collective;
  uint8_t rail = 0;
  uint32_t generation = 0;  // Of a link: how many this pair of ranks has had before it.
  Report report;
  SenderInfo sender;
  PaxosRequest motion;
  Bytes card;  // With an applicant's lifeline.

  auto fields() {
    return std::tie(purpose, communicator, to, from, nonce, traffic, rail, generation, report,
                    sender, motion, card);
  }
};

struct Reply {
  bool accepted = false;  // For a link. If both ends dial at once, one of them is declined.
  Report report;
  SenderInfo sender;
  PaxosReply vote;

  auto fields() { return std::tie(accepted, report, sender, vote); }
};

// The reply to `rosters`.
struct RosterList {
  std::vector<FlatRoster> rosters;
  std::vector<std::string> inits;

  auto fields() { return std::tie(rosters, inits); }
};

// The reply to `join`.
struct JoinReply {
  uint32_t version = wire_version;  // It comes first in every version.
  tutti_status status = TUTTI_OK;
  std::string failure;
  std::vector<std::string> settings;
  FlatRoster roster;  // Without its key.
  View view;

  auto fields() { return std::tie(version, status, failure, settings, roster, view); }
};

}  // namespace tutti
