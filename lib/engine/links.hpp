// The links of one lane, by peer and channel. Only the lane's driver uses them.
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
        size_(endpoint.context.size),
        by_id_(size_) {}
  ~Links() override { close(); }

  Link* operator[](LinkId id) const override {
    return index_of(id) < by_id_.size() ? by_id_[index_of(id)] : nullptr;
  }
  [[nodiscard]] int peer_of(const Link& link) const override;
  void request(LinkId id) override { connector_.request(traffic_, id); }
  bool collect() override { return connector_.has_ready(traffic_) && take_ready(); }

  // Called in `collect` before a link is taken up. It must close any link that this replaces.
  std::function<void(const ReadyLink&)> on_ready;

  // Links that are begun in `epoch` can be collected from now on.
  void enter(uint32_t epoch);

  // To sleep: arm, look once more, sleep unless that found something, and disarm. A message wakes
  // the sleeper if it comes on a link for which `is_awaited` holds.
  void arm(const std::function<bool(LinkId)>& is_awaited);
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
    LinkId id;
    size_t end;  // The end of this link's poll entries, which follow the previous link's.
  };

  [[nodiscard]] size_t index_of(LinkId id) const { return id.channel * size_ + id.peer; }
  bool take_ready();

  Connector& connector_;
  const Doorbell& doorbell_;
  Traffic traffic_;
  uint32_t epoch_ = 0;
  const size_t size_;
  std::vector<Link*> by_id_;
  std::list<ReadyLink> links_;
  std::vector<Armed> armed_;
  std::vector<pollfd> entries_;
};

}  // namespace tutti
