// A kernel's link to one peer. For each direction and channel it has a queue of slots, which lies
// at the receiver: in its pool if the two ranks map each other's, or else in pinned memory, where
// the proxy is the other end. A kernel only ever writes to a peer, and polls its own side.
//
// A queue's messages are numbered from 1, and message n lies in slot n % queue_slots:
//
//   | header | payload | packets |
//
// The sender writes the payload, a fence and the header. A small message between two GPUs needs no
// fence: it goes as packets, which carry the message's number beside every 4 bytes, as in NCCL's
// LL. The receiver returns a slot by writing its count of released messages, the credit, to the
// sender.
#pragma once

#include <cstdint>

namespace tutti::cuda {

// As a kernel sees it. Host code may follow one only if it points to pinned memory.
using Address = uint64_t;

inline constexpr uint32_t queue_slots = 4;
inline constexpr uint32_t pack_bytes = 16;  // What a thread loads or stores at once.
inline constexpr uint32_t header_bytes = 128;
inline constexpr uint32_t credit_stride = 32;  // From one channel's credit to the next one's.
inline constexpr uint32_t max_channels = 64;

// A header's fields are packets too, so they may arrive in any order.
enum Field : uint8_t { signature_low, signature_high, payload_bytes, lent_low, lent_high };

// The GPU stores and loads 8 bytes as one.
constexpr uint64_t packet_of(uint32_t value, uint32_t number) {
  return uint64_t{number} << 32 | value;
}

// The queues of all channels in one direction. Those of channel 0 come first.
struct Queues {
  Address slots = 0;
  Address credits = 0;  // At the sender.
  // With GPUDirect: slots of the same shape in device memory, for payloads from `min_direct_bytes`.
  Address direct = 0;
};
inline constexpr uint32_t min_direct_bytes = 32 << 10;
// Below this size, a copy costs less than the wait for the reader at the end of the call.
inline constexpr uint32_t min_lent_bytes = 16 << 10;

// One channel's counts of a link's messages. They stay on the device, so a launch can be replayed.
struct Counts {
  uint32_t sent;
  uint32_t released;
};

struct LinkEnd {
  Queues out;
  Queues in;
  Address counts = 0;  // One Counts for each channel.
  // If the peer shares this rank's context, the two may lend: a header then says where the payload
  // lies in the sender's buffer. This is the word that shows that the peer has withdrawn its loans.
  Address withdrawn = 0;
  int32_t peer = 0;
  bool is_proxied = false;
};

// What all links of a communicator have in common.
struct Geometry {
  uint32_t channels = 1;
  uint32_t slot_bytes = 0;
  uint32_t max_payload_bytes = 0;
  uint32_t max_packed_bytes = 0;  // The largest payload that goes as packets, at twice the size.
};

}  // namespace tutti::cuda
