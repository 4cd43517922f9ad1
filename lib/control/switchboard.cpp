#include "lib/control/switchboard.hpp"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "lib/base/log.hpp"
#include "transports/shm/shm.hpp"
#include "transports/tcp/tcp.hpp"

namespace tutti {

class Switchboard::Handshake final : public Errand {
 public:
  Handshake(Switchboard& switchboard, Traffic traffic, Connection connection)
      : switchboard_(switchboard), traffic_(traffic), connection_(std::move(connection)) {}

  [[nodiscard]] pollfd entry() const override {
    return {connection_.sockets.front().get(), POLLIN, 0};
  }

  bool advance(double /*time*/) override {
    try {
      if (!connection_.link->handshake()) return false;
    } catch (const Failure& failure) {
      // Whoever needs the link will find out what became of the peer.
      if (failure.status() == TUTTI_PEER_LOST) return true;
      throw;
    }
    switchboard_.deliver(traffic_, std::move(connection_));
    return true;
  }

 private:
  Switchboard& switchboard_;
  Traffic traffic_;
  Connection connection_;
};

Switchboard::Switchboard(Service& service, const Desk& desk, Courier& courier,
                         const Settings& settings)
    : service_(service), desk_(desk), courier_(courier), settings_(settings) {}

void Switchboard::request(Traffic traffic, int peer) {
  service_.post(desk_, [=, this] {
    const std::vector<RailState>& rails = line(traffic, peer).rails;
    for (int rail = 0; rail < std::ssize(rails); ++rail) {
      if (rails[rail] == RailState::idle) dial(traffic, peer, rail);
    }
  });
}

std::vector<Connection> Switchboard::take_arrivals(Traffic traffic) {
  const std::lock_guard lock(mutex_);
  Tray& tray = trays_[size_t(traffic)];
  tray.filled = false;
  return std::exchange(tray.connections, {});
}

std::set<int> Switchboard::linked_peers() const {
  const std::lock_guard lock(mutex_);
  return linked_;
}

Switchboard::Line& Switchboard::line(Traffic traffic, int peer) {
  Line& found = lines_[{traffic, peer}];
  if (found.rails.empty()) {
    found.rails.resize(desk_.roster().rails(peer));
    found.sockets.resize(found.rails.size());
  }
  return found;
}

// A dial has no deadline of its own: whoever waits for the link watches the peer.
void Switchboard::dial(Traffic traffic, int peer, int rail) {
  line(traffic, peer).rails[rail] = RailState::dialling;
  const Request request{.purpose = Purpose::link, .traffic = traffic, .rail = uint8_t(rail)};
  courier_.send(peer, request, forever, [=, this](Outcome outcome) {
    RailState& state = line(traffic, peer).rails[rail];
    if (state != RailState::dialling) return;
    state = RailState::idle;
    if (outcome.reply.accepted) plug(traffic, peer, rail, std::move(outcome.socket));
  });
}

// When two dials cross, the lower rank's is the one that counts.
void Switchboard::serve(const Request& request, Channel channel, const Key& session_key) {
  const auto [traffic, peer, rail] = std::tuple(request.traffic, request.from, request.rail);
  const int socket = channel.socket().get();
  const bool other_user = !local_address(channel.socket()) && credentials_of(socket).uid != geteuid();
  if (other_user || traffic > Traffic::point_to_point || rail >= desk_.roster().rails(peer)) return;
  RailState& state = line(traffic, peer).rails[rail];
  const bool accepted =
      state == RailState::idle || (state == RailState::dialling && peer < desk_.roster().rank);
  const Frame frame(session_key, encode(Reply{accepted}));
  if (!accepted) return service_.answer(desk_, std::move(channel), frame);
  state = RailState::taken;
  service_.answer(desk_, std::move(channel), frame, [this, request](Descriptor answered) {
    plug(request.traffic, request.from, request.rail, std::move(answered));
  });
}

void Switchboard::plug(Traffic traffic, int peer, int rail, Descriptor socket) {
  Line& its = line(traffic, peer);
  its.rails[rail] = socket ? RailState::taken : RailState::idle;
  its.sockets[rail] = std::move(socket);
  if (!std::ranges::all_of(its.sockets, [](const Descriptor& one) { return bool(one); })) return;
  Connection connection{peer, std::move(its.sockets)};
  connection.link = connect(traffic, connection.sockets);
  log(settings_.verbosity, TUTTI_LOG_INFO,
      fmt::format("rank {} is linked to rank {} through {}", desk_.roster().rank, peer,
                  local_address(connection.sockets.front()) ? "tcp" : "shm"));
  {
    const std::lock_guard lock(mutex_);
    linked_.insert(peer);
  }
  service_.post(desk_, std::make_unique<Handshake>(*this, traffic, std::move(connection)));
}

std::unique_ptr<Link> Switchboard::connect(Traffic traffic,
                                           const std::vector<Descriptor>& sockets) {
  std::vector<int> numbers(sockets.size());
  std::ranges::transform(sockets, numbers.begin(), &Descriptor::get);
  if (local_address(sockets.front())) return make_tcp_transport()->connect(numbers);
  // Point-to-point links share no window, since one slow receiver must not hold up the others.
  const ShmOptions options{.single_copy = settings_.single_copy};
  if (traffic == Traffic::point_to_point) return make_shm_transport(options)->connect(numbers);
  if (!collective_shm_) collective_shm_ = make_shm_transport(options);
  return collective_shm_->connect(numbers);
}

void Switchboard::deliver(Traffic traffic, Connection connection) {
  const std::lock_guard lock(mutex_);
  Tray& tray = trays_[size_t(traffic)];
  tray.connections.push_back(std::move(connection));
  tray.filled = true;
  tray.doorbell.ring();
}

}  // namespace tutti
