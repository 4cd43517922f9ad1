// Makes one rank's links, on the service thread, when either end first needs one. It gathers the
// link's connections, runs a LinkHandshake over them, and queues the finished link for its lane.
#pragma once

#include <set>

#include "lib/control/context.hpp"
#include "lib/control/rpc_client.hpp"

namespace tutti {

// Tells a link from the earlier ones between the same two ranks.
struct LinkSerial {
  uint32_t epoch = 0;       // In which the pair's first link was begun.
  uint32_t generation = 0;  // How often the link has been made again. Both ends agree on this.

  bool operator==(const LinkSerial&) const = default;
};

struct ReadyLink {
  LinkId id;
  LinkSerial serial;
  std::vector<ByteStream> sockets;
  std::unique_ptr<Link> link;  // Declared after its sockets, so that it is destroyed first.
  std::string problem;         // Why `link` is null, if it could not be made again.
};

// What carries a link, for tutti-info.
struct LinkPath {
  std::string transport;
  std::string fallback;                                  // Why a better transport has failed.
  std::vector<NetworkPort> ports;                        // Of a module.
  std::vector<std::pair<Address, Address>> connections;  // The near and far ends of TCP ones.
};

class Connector {
 public:
  Connector(Context& context, const Handler& handler, RpcClient& rpc_client)
      : context_(context), handler_(handler), rpc_client_(rpc_client) {}

  // Any thread may call these.

  // Dials the connections that the link still lacks. It does no harm to ask again.
  void request(Traffic traffic, LinkId id);
  // Makes a point-to-point link again, unless the peer has begun to do so.
  void reconnect(int peer, LinkSerial broken);
  // `notify` runs on the service thread when such a link is ready. Null removes it.
  void on_reconnected(std::function<void()> notify);
  // The lane's doorbell rings when this becomes true.
  [[nodiscard]] bool has_ready(Traffic traffic) const {
    return ready_[size_t(traffic)].is_filled.load(std::memory_order_relaxed);
  }
  // Links of a later epoch than the lane's stay in the queue.
  std::list<ReadyLink> take_ready(Traffic traffic, uint32_t epoch);
  [[nodiscard]] std::set<int> linked_peers() const;
  // Of the last point-to-point link to the peer. Empty if there has been none.
  [[nodiscard]] LinkPath path_to(int peer) const;

  // Only the service thread calls these.

  void serve(const Request& request, Incoming incoming);
  // Forgets all links for collectives, and the point-to-point links to the ranks in `changed`.
  void on_new_epoch(uint32_t epoch, std::span<const int> changed);

 private:
  friend class LinkHandshake;

  enum class DialState { idle, dialling, connected };

  // The connections of a link. The entry stays afterwards, so that stale requests are declined.
  struct PendingLink {
    LinkSerial serial;
    std::vector<DialState> states;
    std::vector<ByteStream> sockets;
    std::set<uint64_t> accepted;  // The nonces of the peer's requests.
  };

  struct ReadyQueue {
    std::list<ReadyLink> links;
    std::atomic<bool> is_filled = false;
    std::set<LinkId> requested;  // Links that the service thread has yet to dial.
    bool ring_is_due = false;
  };

  PendingLink& pending(Traffic traffic, LinkId id);
  void start_generation(int peer, uint32_t generation);
  [[nodiscard]] bool is_current(Traffic traffic, LinkId id, LinkSerial serial) const;
  void dial_requested(Traffic traffic);
  void dial(Traffic traffic, LinkId id, uint8_t connection);
  void attach(Traffic traffic, LinkId id, int connection, ByteStream socket);
  void deliver(Traffic traffic, ReadyLink ready);

  Context& context_;
  const Handler& handler_;
  RpcClient& rpc_client_;

  // Only the service thread touches these.
  uint32_t epoch_ = 0;
  std::map<std::pair<Traffic, LinkId>, PendingLink> pending_;
  std::map<std::string, std::unique_ptr<Transport>> transports_;
  std::set<std::string> warned_of_;  // Transports that some link has fallen back from.
  double refused_at_ = -1;           // The last turn in which too many descriptors were in flight.

  mutable std::mutex mutex_;
  std::array<ReadyQueue, 3> ready_;
  std::set<int> linked_;
  std::map<int, LinkPath> paths_;
  std::function<void()> on_reconnected_;
};

}  // namespace tutti
