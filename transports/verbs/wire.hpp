// What the two ends of a verbs link tell each other, apart from the records in their rings.
#pragma once

#include "transports/verbs/rail.hpp"
#include "transports/verbs/ring.hpp"

namespace tutti::verbs {

// A link's first memory holds its two rings of level 0, and then two RingAddresses: the peer's
// answer to a request for a larger ring, and this end's.
inline constexpr size_t answer_in = 2 * RingShape().room();
inline constexpr size_t answer_out = answer_in + sizeof(RingAddress);

// An immediate value, or note, is a Credit with at most one of these bits, and a level above them.
inline constexpr uint32_t with_record = 1 << 16;   // The record lies in the ring of that level.
inline constexpr uint32_t with_request = 1 << 17;  // The sender wants a ring of that level.
inline constexpr uint32_t with_answer = 1 << 18;
inline constexpr int level_shift = 19;

struct LinkAddress {
  RingAddress inbox;
  uint32_t messages;  // How many uncredited messages the queues are made for.
  uint32_t rail_count;
  std::array<RailAddress, max_rails> rails;
};

}  // namespace tutti::verbs
