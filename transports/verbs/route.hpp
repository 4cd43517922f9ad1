// How a queue pair reaches its peer, and how long it keeps trying. Like those in ports.hpp, these
// choices are pure functions.
#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cerrno>

#include "transports/verbs/ports.hpp"

namespace tutti::verbs {

struct RailAddress {
  uint32_t queue_pair;
  uint32_t first_packet;
  uint32_t max_message;
  uint16_t lid;
  uint16_t pkey;
  uint16_t mtu;
  uint8_t reads;  // How many RDMA reads the port serves at once.
  uint8_t needs_global_route;
  uint8_t gid_count;
  std::array<Gid, max_gids> gids;
};

struct RailRoute {
  Gid source;
  Gid destination;
  uint16_t lid = 0;
  bool is_global = false;  // Whether packets carry the GIDs.
  unsigned mtu = 0;
};

// Ports of one subnet may have different FLIDs, and then only the prefix's last 16 bits name it.
inline bool same_subnet(const Gid& one, const Gid& other) {
  const int first = flid_of(one) != 0 || flid_of(other) != 0 ? 6 : 0;
  return std::equal(&one.bytes[first], &one.bytes[8], &other.bytes[first]);
}

// Throws if the two ports cannot exchange packets. `port` is this end's name.
inline RailRoute choose_route(std::string_view port, const RailAddress& mine,
                              const RailAddress& peer) {
  const auto gids =
      match_gids(std::span(mine.gids).first(mine.gid_count),
                 std::span(peer.gids).first(std::min<size_t>(peer.gid_count, max_gids)));
  if (!gids) {
    throw Failure(TUTTI_UNSUPPORTED,
                  fmt::format("{} has {} and the peer's port has {}, and no two of their GIDs are "
                              "of one kind",
                              port, describe(mine.gids[0]), describe(peer.gids[0])));
  }
  if (((mine.pkey ^ peer.pkey) & ~full_member) != 0 ||
      ((mine.pkey | peer.pkey) & full_member) == 0) {
    throw Failure(TUTTI_UNSUPPORTED,
                  fmt::format("{} has the partition key {:#06x} and the peer's port has {:#06x}; "
                              "they need one partition, with a full member (verbs_pkey)",
                              port, mine.pkey, peer.pkey));
  }
  const auto& [source, destination] = *gids;
  const bool is_routed = !same_subnet(source, destination);
  return {.source = source,
          .destination = destination,
          .lid = is_routed && flid_of(destination) != 0 ? flid_of(destination) : peer.lid,
          .is_global = is_routed || mine.needs_global_route != 0 || peer.needs_global_route != 0,
          .mtu = std::min(mine.mtu, peer.mtu)};
}

// On RoCE, ibv_modify_qp asks for the next hop's MAC address, and gives ETIMEDOUT after a second
// with no answer. That happens on a busy fabric, or while a link flaps. `retries` counts those
// made.
inline bool should_retry_connect(int error, int retries, const VerbsSettings& settings) {
  return error == ETIMEDOUT && retries < settings.connect_retries;
}

// How often an unacknowledged packet is sent again. Soft-RoCE takes 7 to mean no limit.
inline uint8_t retry_count(uint32_t vendor, const VerbsSettings& settings) {
  constexpr uint32_t soft_roce = 0xff'ffff;
  return static_cast<uint8_t>(std::min(settings.retries, vendor == soft_roce ? 6 : 7));
}

// `granted` is the size that ibv_create_qp has written back. The hns and vmw_pvrdma providers lower
// it with no error, even to 0.
constexpr bool goes_inline(size_t size, size_t granted) { return size > 0 && size <= granted; }

}  // namespace tutti::verbs
