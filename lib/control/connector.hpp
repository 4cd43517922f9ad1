// Makes one rank's links, on the service thread, when either end first needs one. It leaves each
// finished link for the lane that will use it.
#pragma once

#include <array>
#include <atomic>
#include <list>
#include <map>
#include <mutex>
#include <set>

#include "lib/control/rpc_client.hpp"
#include "transports/shm/shm.hpp"

namespace tutti {

// Tells a link from the earlier ones between the same two ranks.
struct LinkSerial {
  uint32_t epoch = 0;       // In which the first of them was begun.
  uint32_t generation = 0;  // How often it has been replaced. Both ends agree on this.

  bool operator==(const LinkSerial&) const = default;
};

struct ReadyLink {
  int peer = 0;
  LinkSerial serial;
  std::vector<ByteStream> sockets;
  std::unique_ptr<Link> link;  // Destroyed before its sockets close.
  std::string problem;  // Only a link that replaces another may be null, and this then says why.
};

class Connector {
 public:
  Connector(Service& service, const Handler& handler, RpcClient& rpc_client,
            const Settings& settings);

  // These may be called on any thread.

  // Dials whatever the link still lacks. It does no harm to ask again.
  void request(Traffic traffic, int peer);
  // Makes a point-to-point link again, unless the peer has begun to do so.
  void replace(int peer, LinkSerial broken);
  // `notify` runs on the service thread when such a link has arrived. Null removes it.
  void on_replacement(std::function<void()> notify);
  [[nodiscard]] bool has_ready(Traffic traffic) const {
    return ready_[size_t(traffic)].filled.load(std::memory_order_relaxed);
  }
  // Those of a later epoch stay until the lane has entered that.
  std::list<ReadyLink> take_ready(Traffic traffic, uint32_t epoch);
  // Rings when a link arrives. Others may ring it too, to wake whoever drives the lane.
  [[nodiscard]] const Doorbell& doorbell(Traffic traffic) const {
    return *ready_[size_t(traffic)].doorbell;
  }
  [[nodiscard]] std::set<int> linked_peers() const;

  // These are the service thread's.

  void serve(const Request& request, FrameStream frames, const Key& session_key);
  // Forgets all links for collectives, and the others to the peers that have come or gone.
  void renew(uint32_t epoch, std::span<const int> changed);

 private:
  class Handshake;

  enum class RailState { idle, dialling, taken };

  // A link in the making. It stays afterwards, with all its rails taken.
  struct PendingLink {
    LinkSerial serial;
    std::vector<RailState> rails;
    std::set<uint64_t> accepted;  // The nonces of the peer's requests.
    std::vector<ByteStream> sockets;
  };

  struct ReadyQueue {
    std::shared_ptr<const Doorbell> doorbell;  // Links from other threads hold it too.
    std::list<ReadyLink> connections;
    std::atomic<bool> filled = false;
    std::set<int> requested;   // Peers that the service thread has yet to dial.
    bool ring_is_due = false;  // The service thread's.
  };

  PendingLink& pending(Traffic traffic, int peer);
  void start_generation(int peer, uint32_t generation);
  [[nodiscard]] bool is_current(Traffic traffic, int peer, LinkSerial serial) const;
  void dial_requested(Traffic traffic);
  void dial(Traffic traffic, int peer, int rail);
  void attach(Traffic traffic, int peer, int rail, ByteStream socket);
  std::unique_ptr<Link> connect(Traffic traffic, std::vector<ByteStream>& sockets);
  [[nodiscard]] bool may_link_by_socket() const;
  Module& module_named(const std::string& name);
  void deliver(Traffic traffic, ReadyLink ready);

  Service& service_;
  const Handler& handler_;
  RpcClient& rpc_client_;
  const Settings& settings_;

  // The service thread's.
  uint32_t epoch_ = 0;
  double refused_at_ = -1;  // The last turn in which too many descriptors were in flight.
  std::map<std::pair<Traffic, int>, PendingLink> pending_;
  std::unique_ptr<ShmTransport> collective_shm_;
  std::map<std::string, std::unique_ptr<Module>> modules_;
  std::set<std::string> given_up_;  // The transports of whose failure it has warned.

  mutable std::mutex mutex_;
  std::array<ReadyQueue, 2> ready_;
  std::set<int> linked_;
  std::function<void()> on_replacement_;
};

}  // namespace tutti
