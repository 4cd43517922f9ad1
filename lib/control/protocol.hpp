// The messages between the service threads of a job. A connection carries one request and one
// reply, and then closes or becomes a link or a lifeline. See docs/internals/control-protocol.md.
#pragma once

#include "lib/control/history.hpp"
#include "lib/control/roster.hpp"
#include "lib/control/view.hpp"
#include "lib/control/waits.hpp"

namespace tutti {

// Covers everything that ranks send each other, on every transport.
inline constexpr uint32_t wire_version = 3;

// One of a lane's links. Point-to-point traffic has only channel 0.
struct LinkId {
  LinkId(int its_peer = -1, int its_channel = 0) : peer(its_peer), channel(its_channel) {}
  auto operator<=>(const LinkId&) const = default;

  int peer;
  int channel;
};

enum class Purpose : uint8_t {
  link,      // Make this connection part of a link.
  exchange,  // Take my report and give me yours. Answer the Paxos request, if I have one.
  rosters,   // From tutti-info: which communicators does this process belong to?
  lifeline,  // Hold this connection for as long as you live.
  join,      // From a replacement: tell me about the job.
  shrink,    // An exchange that is answered even after the communicator has been destroyed.
  fence,     // An exchange that says: the communicator has been shrunk without you.
};

// The collectives on CUDA memory that a rank has put on streams, captured ones aside.
struct GpuCalls {
  bool has_unfinished = false;
  // The `count`th of them came after exactly `host_calls` collectives on host memory. The count is
  // 0 once the rank has captured any.
  uint64_t count = 0;
  uint64_t host_calls = 0;

  auto fields() { return std::tie(has_unfinished, count, host_calls); }
};

// The state of the rank that sends it.
struct Report {
  HistorySnapshot history;
  HistorySnapshot gpu_history;
  GpuCalls gpu_calls;
  std::vector<Wait> waits;
  // In destroy, once the sender has no more to send: how many envelopes it has sent to the reader.
  int64_t envelopes = -1;
  bool leaving = false;  // The sender is in destroy, and makes no more calls.
  // The communicator's failure, if it has one.
  tutti_status status = TUTTI_OK;
  std::string failure;
  int32_t blamed = -1;
  // For a later shrink; see reachability.hpp.
  int32_t given_up = -1;
  std::vector<int32_t> doubted;
  uint32_t shrinks = 0;

  [[nodiscard]] const HistorySnapshot& history_of(Traffic traffic) const {
    return traffic == Traffic::gpu ? gpu_history : history;
  }
  // Null unless the sender is asleep in a collective call of that lane.
  [[nodiscard]] const Wait* collective_wait(Traffic traffic = Traffic::collective) const {
    const auto found = std::ranges::find(waits, collective_kind(traffic), &Wait::kind);
    return found == waits.end() ? nullptr : &*found;
  }
  auto fields() {
    return std::tie(history, gpu_history, gpu_calls, waits, envelopes, leaving, status, failure,
                    blamed, given_up, doubted, shrinks);
  }
};

struct Request {
  Purpose purpose = Purpose::exchange;
  uint64_t communicator = 0;
  int32_t to = 0;
  int32_t from = -1;  // -1 is tutti-info or a replacement.
  uint64_t nonce = 0;
  // Which connection of which link this is to be.
  Traffic traffic = Traffic::collective;
  uint8_t channel = 0;
  uint8_t connection = 0;
  uint32_t generation = 0;
  bool is_late = false;  // For a lifeline: see Lifelines::hold.
  Report report;
  SenderInfo sender;
  Bytes payload;  // For lib/membership: a PaxosRequest, or with a lifeline a candidate's card.

  auto fields() {
    return std::tie(purpose, communicator, to, from, nonce, traffic, channel, connection,
                    generation, is_late, report, sender, payload);
  }
};

struct Reply {
  bool accepted = false;  // If both ends dial a link at once, one of them is declined.
  Report report;
  SenderInfo sender;
  Bytes payload;  // A PaxosReply, if the request had a PaxosRequest.

  auto fields() { return std::tie(accepted, report, sender, payload); }
};

// The reply to `rosters`.
struct RosterList {
  std::vector<FlatRoster> rosters;
  std::vector<std::string> inits;

  auto fields() { return std::tie(rosters, inits); }
};

// The reply to `join`.
struct JoinReply {
  uint32_t version = wire_version;  // The first field in every version.
  tutti_status status = TUTTI_OK;
  std::string failure;
  std::vector<std::string> settings;
  FlatRoster roster;  // Without its key.
  View view;

  auto fields() { return std::tie(version, status, failure, settings, roster, view); }
};

}  // namespace tutti
