// The links of one lane, by peer. Only the lane's driver uses them.
#pragma once

#include "lib/control/endpoint.hpp"
#include "lib/engine/executor.hpp"

namespace tutti {

class Links final : public PeerLinks {
 public:
  Links(Endpoint& endpoint, Traffic traffic)
      : connector_(endpoint.connector),
        doorbell_(*endpoint.context.doorbell(traffic)),
        traffic_(traffic),
        by_peer_(endpoint.context.size) {}
  ~Links() override { close(); }

  Link* operator[](int peer) const override { return by_peer_[peer]; }
  [[nodiscard]] int peer_of(const Link& link) const override;
  void request(int peer) override { connector_.request(traffic_, peer); }
  bool collect() override { return connector_.has_ready(traffic_) && take_ready(); }

  // Called in `collect` before a link is taken up. It must close any link that this replaces.
  std::function<void(const ReadyLink&)> on_ready;

  // Links that are begun in `epoch` can be collected from now on.
  void enter(uint32_t epoch);

  // To sleep: arm, look once more, sleep unless that found something, and disarm. A message wakes
  // the sleeper if it comes from a peer for which `is_awaited` holds.
  void arm(const std::function<bool(int peer)>& is_awaited);
  void sleep(double seconds);
  void disarm();
  // Any thread may call this.
  void wake() const { doorbell_.ring(); }

  // A peer that is not in `but`, and that would miss something if this process ended now.
  std::optional<int> find_undelivered(const std::set<int>& but);
  void stop_reading();
  // These withdraw what was lent. `reconnect` also has a point-to-point link made again.
  void reconnect(int peer);
  void close(int peer);
  void close();

 private:
  struct Armed {
    int peer;
    size_t end;  // The end of this link's poll entries, which follow the previous link's.
  };

  bool take_ready();

  Connector& connector_;
  const Doorbell& doorbell_;
  Traffic traffic_;
  uint32_t epoch_ = 0;
  std::vector<Link*> by_peer_;
  std::list<ReadyLink> links_;
  std::vector<Armed> armed_;
  std::vector<pollfd> entries_;
};

}  // namespace tutti
