// Moves the messages of a kernel's proxied links between their queues in pinned memory and ordinary
// links. It knows no plan and no call: it finds its work in the queues, and never calls CUDA.
//
// All channels share one Link. A message leaves only when the peer's queue has room for it, so the
// Link can always be read, and no channel waits behind another.
#pragma once

#include "lib/engine/executor.hpp"
#include "lib/gpu/topology.hpp"

namespace tutti::device {

// The lane's links of channel 0 carry the host's own messages, for set-up and for commits.
inline LinkId proxy_link(int peer) { return {peer, 1}; }

class Proxy {
 public:
  // No kernel may be using the queues, which it empties. The topology must outlive it.
  Proxy(PeerLinks& links, const Topology& topology);

  // Returns whether any data has moved.
  bool advance();

  // Where processes take turns on a GPU, a kernel that has yielded has to hear of its peers'
  // progress. `announce` tells the mapped peers of this rank's. `news_from` grows with a peer's
  // announcements, and with all that moves on a proxied link.
  void announce();

  [[nodiscard]] uint64_t news_from(int peer) const { return peers_[peer].news; }

 private:
  enum class Kind : uint8_t {
    message,    // The kernel's signature, and then the payload.
    signature,  // That of the `direct` message which follows.
    direct,     // A payload from device memory.
    credit,
    progress,
  };

  struct Channel {
    uint32_t sent = 0;
    uint32_t returned = 0;      // The credit that the kernel has for what was sent.
    uint32_t acknowledged = 0;  // What the peer's kernel is known to have released.
    uint32_t received = 0;
    uint32_t told = 0;  // What the peer knows this rank's kernel to have released.
  };

  struct Peer {
    const cuda::LinkEnd* end = nullptr;
    std::vector<Channel> channels;  // Empty for a mapped peer.
    uint64_t news = 0;
    bool is_requested = false;
    bool owes_announcement = false;
    size_t next_channel = 0;
    bool has_sent_signature = false;  // Of the next channel's direct message.
  };

  [[nodiscard]] size_t offset_of(size_t channel, uint32_t number) const;
  Link* link_for_sending(Peer& peer);
  bool return_slots(Peer& peer, Link& link) const;
  bool send(Peer& peer);
  enum class Sending : uint8_t { sent, nothing, no_room };
  Sending send_next(Peer& peer, size_t index);
  static uint64_t signature_for(Kind kind, Peer& peer, size_t index);
  bool receive(Peer& peer, Link& link);
  bool take(Peer& peer, Link& link, const Message& message);

  PeerLinks& links_;
  const cuda::Geometry geometry_;
  std::vector<Peer> peers_;  // By rank.
};

}  // namespace tutti::device
