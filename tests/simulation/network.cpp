#include "tests/simulation/network.hpp"

#include <sys/socket.h>

#include <algorithm>

#include "transports/shm/shm.hpp"

namespace tutti::simulation {

int Network::Node::peer_of(const Link& link) const {
  const auto found = std::ranges::find(ends_, &link, [](const End& end) { return end.link.get(); });
  require(found != ends_.end(), "a link was named that is not this rank's");
  return static_cast<int>(found - ends_.begin());
}

bool Network::Node::collect() {
  bool any = false;
  for (End& end : ends_) {
    if (!end.link || end.is_collected || end.arrives_at > network_.world_.now) continue;
    any = end.is_collected = true;
    if (end.simulated != nullptr) end.link->disarm(true);
  }
  return any;
}

void Network::Node::disarm() {
  if (!network_.has_closings_) return;
  for (const End& end : ends_) {
    if (end.is_collected && end.simulated != nullptr) end.link->disarm(true);
  }
}

void Network::Node::wake_real_peers() {
  for (int peer = 0; shm_ && peer < network_.size_; ++peer) {
    if (ends_[peer].socket) network_.world_.wake(peer, network_.world_.now);
  }
}

bool Network::Node::is_in_use() const {
  return std::ranges::any_of(ends_, [](const End& end) {
    return end.link && (end.link->busy() || (end.simulated && end.simulated->is_fetching()));
  });
}

void Network::Node::close() {
  is_closed_ = network_.has_closings_ = true;
  for (End& end : ends_) {
    end.link.reset();
    end.simulated = nullptr;
  }
}

Network::Network(World& world, int size, bool hides_windows)
    : world_(world), size_(size), hazard_([this](SimulatedLink& link) {
        if (fuse_ > 0 && --fuse_ == 0) strike(link);
      }) {
  kinds_.resize(1 + world.dice.below(4));
  for (Kind& kind : kinds_) {
    kind = Kind::random(world);
    kind.hides_window = hides_windows;
  }
  for (int rank = 0; rank < size; ++rank) {
    nodes_.emplace_back(*this, rank).windows_.resize(kinds_.size());
  }
}

void Network::reopen() {
  for (Node& node : nodes_) {
    node.close();
    for (Node::End& end : node.ends_) end = {};
    node.is_closed_ = false;
  }
  fuse_ = 0;
  victim_.reset();
  has_had_fault_ = has_closings_ = false;
}

void Network::connect(int one, int other) {
  require(one != other, "a rank asked for a link to itself");
  if (nodes_[one].ends_[other].is_made) return;
  const size_t kind = world_.dice.below(kinds_.size());
  const bool is_real = uses_shared_memory_ && kind == 0;
  if (is_real) connect_shared_memory(nodes_[one], nodes_[other]);
  const auto wire = std::make_shared<Wire>(std::array{one, other});
  for (const int side : {0, 1}) {
    Node& node = nodes_[wire->ranks[side]];
    Node::End& end = node.ends_[wire->ranks[1 - side]];
    end.is_made = true;
    end.arrives_at = world_.now + world_.spread(12);
    world_.wake(node.rank_, end.arrives_at);
    if (is_real) continue;
    auto link = std::make_unique<SimulatedLink>(world_, kinds_[kind], node.windows_[kind], wire,
                                                side, hazard_);
    if (node.is_closed_) continue;
    end.simulated = link.get();
    end.link = std::move(link);
  }
}

void Network::connect_shared_memory(Node& one, Node& other) {
  std::array<int, 2> sockets{};
  require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, sockets.data()) == 0,
          "the simulation could not make a socket");
  const std::array nodes{&one, &other};
  const std::array ends{&one.ends_[other.rank_], &other.ends_[one.rank_]};
  for (const int side : {0, 1}) {
    if (!nodes[side]->shm_) nodes[side]->shm_ = make_shm_transport({});
    ends[side]->socket = Descriptor([&] { return sockets[side]; });
    ends[side]->link = nodes[side]->shm_->connect(std::span(&sockets[side], 1));
  }
  for (std::array<bool, 2> ready{}; !ready[0] || !ready[1];) {
    for (const int side : {0, 1}) ready[side] = ready[side] || ends[side]->link->handshake();
  }
  world_.coverage.meet("link: real shared memory");
}

void Network::strike(SimulatedLink& link) {
  has_had_fault_ = has_closings_ = true;
  if (world_.dice.one_in(3)) {
    world_.coverage.meet("fault: a link throws");
    throw InjectedFailure();
  }
  if (world_.dice.one_in(2)) {
    world_.coverage.meet("fault: a link is cut");
    return link.cut();
  }
  world_.coverage.meet("fault: a rank dies");
  victim_ = static_cast<int>(world_.dice.below(size_));
}

}  // namespace tutti::simulation
