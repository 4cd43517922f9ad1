#include "tests/simulation/network.hpp"

#include <sys/socket.h>

#include <algorithm>

#include "tests/support/handshake.hpp"
#include "transports/backlog.hpp"

namespace tutti::simulation {

int Network::Node::peer_of(const Link& link) const {
  const auto found = std::ranges::find(ends_, &link, [](const End& end) { return end.link.get(); });
  require(found != ends_.end(), "a link was named that is not this rank's");
  return found->id.peer;
}

void Network::Node::request(LinkId id) {
  require(id.peer != rank_, "a rank asked for a link to itself");
  require(id.channel < network_.channels_, "a rank asked for a channel that was not agreed");
  if (network_.generation(rank_, id.peer, id.channel) == 0)
    network_.connect(rank_, id.peer, id.channel);
}

bool Network::Node::collect() {
  bool any = false;
  for (auto next = arrivals_.begin(); next != arrivals_.end();) {
    const auto end = next++;
    if (end->arrives_at > network_.world_.now) continue;
    if (End& place = ends_[index_of(end->id)]; end->generation > place.generation) {
      if (on_ready) on_ready(end->id.peer, end->generation > 1);
      require(!place.link, "a rank has two links to one peer");
      if (end->simulated != nullptr) end->link->disarm(true);
      place = std::move(*end);
      any = true;
    }
    arrivals_.erase(end);
  }
  return any;
}

void Network::Node::disarm() {
  if (!network_.has_closings_) return;
  for (const End& end : ends_) {
    if (end.simulated != nullptr) end.link->disarm(true);
  }
}

void Network::Node::wake_real_peers() {
  if (!shm_) return;
  for (const End& end : ends_) {
    if (end.stream) network_.world_.wake(end.id.peer, network_.world_.now);
  }
}

bool Network::Node::is_in_use() const {
  return std::ranges::any_of(ends_, [](const End& end) {
    return end.link && (end.link->busy() || (end.simulated && end.simulated->is_fetching()));
  });
}

void Network::Node::replace(int peer) {
  End& end = ends_[peer];
  if (!end.link) return;
  end.link.reset();
  end.simulated = nullptr;
  if (end.generation == network_.generation(rank_, peer) && !network_.nodes_[peer].is_closed_) {
    network_.connect(rank_, peer, 0);
  }
}

void Network::Node::close() {
  is_closed_ = network_.has_closings_ = true;
  arrivals_.clear();
  for (End& end : ends_) {
    end.link.reset();
    end = {};
  }
}

Network::Network(World& world, int size, Windows windows, int channels, int depth)
    : world_(world),
      size_(size),
      windows_(depth > 1 ? Windows::none : windows),
      channels_(channels),
      depth_(depth),
      generations_(size * size * channels),
      fault_hook_([this](SimulatedLink& link) {
        // Loans are few among all the calls, and a fault in one has the most to go wrong.
        if (calls_to_fault_ > 0 && link.has_just_lent() && world_.dice.one_in(8))
          calls_to_fault_ = 1;
        if (calls_to_fault_ == 0) return;
        --calls_to_fault_;
        if (calls_to_fault_ == 0) inject_fault(link);
      }) {
  kinds_.resize(1 + world.dice.below(4));
  for (Kind& kind : kinds_) {
    kind = Kind::random(world);
    kind.shares_window &= windows_ != Windows::none;
    kind.hides_window = windows_ == Windows::hidden;
  }
  for (int rank = 0; rank < size; ++rank) {
    nodes_.emplace_back(*this, rank).windows_.resize(channels * kinds_.size());
  }
}

// After a violation, a real link would wait for ever for a reader that was stopped in mid-step.
Network::~Network() {
  for (const Node& node : nodes_) {
    for (const Node::End& end : node.ends_) {
      if (end.link) end.link->stop_reading();
    }
  }
}

void Network::reopen() {
  for (Node& node : nodes_) {
    node.close();
    node.is_closed_ = false;
  }
  std::ranges::fill(generations_, 0);
  calls_to_fault_ = 0;
  victim_.reset();
  has_had_fault_ = has_closings_ = false;
}

void Network::connect(int one, int other, int channel) {
  const int number = ++generation(one, other, channel);
  const size_t kind = world_.dice.below(kinds_.size());
  std::array<Node::End, 2> ends{Node::End{{other, channel}, number},
                                Node::End{{one, channel}, number}};
  if (uses_shared_memory_ && kind == 0) connect_shared_memory(ends);
  const auto wire = std::make_shared<Wire>();
  wire->ranks = {one, other};
  for (const int side : {0, 1}) {
    Node& node = nodes_[wire->ranks[side]];
    Node::End& end = ends[side];
    if (!end.link) {
      auto link = std::make_unique<SimulatedLink>(world_, kinds_[kind],
                                                  node.windows_[channel * kinds_.size() + kind],
                                                  wire, side, fault_hook_);
      end.simulated = link.get();
      end.link = std::move(link);
    }
    if (depth_ > 1) end.link = with_backlog(std::move(end.link), backlog_for(depth_));
    end.arrives_at = world_.now + world_.spread(12);
    world_.wake(node.rank_, end.arrives_at);
    if (!node.is_closed_) node.arrivals_.push_back(std::move(end));
  }
}

// As between two processes, or as between two threads, which also lend their private memory.
void Network::connect_shared_memory(std::array<Node::End, 2>& ends) {
  std::array<ByteStream, 2> streams = ByteStream::pair_in_process();
  std::array<int, 2> sockets{};
  if (world_.dice.one_in(3)) {
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, sockets.data()) == 0,
            "the simulation could not make a socket");
    for (const int side : {0, 1}) streams[side] = Descriptor([&] { return sockets[side]; });
  }
  if (!doorbell_) doorbell_ = std::make_shared<const Doorbell>();
  std::array<TransportLink*, 2> links{};
  for (const int side : {0, 1}) {
    std::unique_ptr<Transport>& shm = nodes_[ends[1 - side].id.peer].shm_;
    if (!shm) shm = make_shm_transport({});
    Node::End& end = ends[side];
    end.stream = std::make_unique<ByteStream>(std::move(streams[side]));
    const InProcess thread{*end.stream, doorbell_, [] { return false; }};
    auto link = shm->connect({std::span(&sockets[side], 1), windows_ == Windows::none ? 0U : 1U,
                              end.stream->is_in_process() ? &thread : nullptr, 0, end.id.channel});
    links[side] = link.get();
    end.link = std::move(link);
  }
  for (std::array<bool, 2> ready{}; !ready[0] || !ready[1];) {
    for (const int side : {0, 1})
      ready[side] = ready[side] || testing::join_with_retries(*links[side]);
  }
  world_.coverage.meet("link: real shared memory");
}

void Network::inject_fault(SimulatedLink& link) {
  has_had_fault_ = has_closings_ = true;
  if (faults_repeat_ && !world_.dice.one_in(4)) calls_to_fault_ = 1 + world_.spread(9);
  const uint64_t choice = world_.dice.below(faults_repeat_ ? 16 : 3);
  if (choice == 0) {
    world_.coverage.meet("fault: a link throws");
    throw InjectedFailure();
  }
  if (choice > 1) {
    world_.coverage.meet("fault: a link is cut");
    return link.cut();
  }
  world_.coverage.meet("fault: a rank dies");
  victim_ = static_cast<int>(world_.dice.below(size_));
}

}  // namespace tutti::simulation
