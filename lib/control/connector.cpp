#include "lib/control/connector.hpp"

#include <unistd.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "lib/os/log.hpp"
#include "lib/control/transports.hpp"
#include "lib/modules/loader.hpp"
#include "lib/control/module_handshake.hpp"
#include "transports/tcp/tcp.hpp"

namespace tutti {
namespace {

// This runs in the caller's init or split, which a moment's shortage of descriptors must not fail.
std::shared_ptr<const Doorbell> make_doorbell() {
  constexpr double retry_seconds = 1;
  for (Shortage shortage;; std::this_thread::sleep_for(as_duration(nap_seconds / 4))) {
    try {
      return std::make_shared<const Doorbell>();
    } catch (const SystemFailure& failure) {
      if (!shortage.endure(failure, now(), retry_seconds)) throw;
    }
  }
}

}  // namespace

// Tries the transports that two ranks have in common, until one of them gives a link.
class Switchboard::Handshake final : public Errand {
 public:
  Handshake(Switchboard& switchboard, Traffic traffic, Connection connection)
      : switchboard_(switchboard),
        roster_(switchboard.desk_.roster()),
        traffic_(traffic),
        connection_(std::move(connection)),
        untried_(transports_between(roster_.card(std::min(roster_.rank, connection_.peer)),
                                    roster_.card(std::max(roster_.rank, connection_.peer)))) {
    if (untried_.back() == "shm" && local_address(socket())) untried_.back() = "tcp";
  }

  [[nodiscard]] pollfd entry() const override {
    // The peer's descriptors stay in the socket until there is room for them, and keep it readable.
    if (lacks_descriptors_) return {-1, 0, 0};
    return negotiation_ ? negotiation_->entry() : connection_.sockets.front().entry(POLLIN);
  }

  // While the kernel refuses descriptors in flight, one handshake tries for all.
  [[nodiscard]] bool wants_tick(double time) const override {
    return !was_refused_ || switchboard_.refused_at_ != time;
  }

  bool advance(double time) override {
    if (!switchboard_.is_current(traffic_, connection_.peer, connection_.serial)) return true;
    lacks_descriptors_ = was_refused_ = false;
    try {
      while (!connection_.link && try_first(time)) continue;
      const bool done = connection_.link && connection_.link->handshake();
      shortage_.end(time);
      if (!done) return false;
    } catch (const SystemFailure& failure) {
      if (!shortage_.endure(failure, time, switchboard_.desk_.patience_with(failure))) throw;
      was_refused_ = failure.in_flight();
      lacks_descriptors_ = !was_refused_;
      if (was_refused_) switchboard_.refused_at_ = time;
      return false;
    } catch (const Failure& failure) {
      // Whoever needs the link will find out what became of the peer. But a TCP connection may have
      // been reset under a peer that lives, so the lane gets a link that closes at its first use.
      if (failure.status() == TUTTI_PEER_LOST) {
        if (!local_address(socket())) return true;
        switchboard_.deliver(traffic_, {connection_.peer,
                                        connection_.serial,
                                        {},
                                        make_tcp_transport()->connect(std::array{-1})});
        return true;
      }
      if (connection_.serial.generation == 0) throw;
      // The path has broken since the first link, which fails only this pair's messages.
      switchboard_.deliver(traffic_,
                           {connection_.peer, connection_.serial, {}, {}, failure.what()});
      return true;
    }
    log(switchboard_.settings_.verbosity, TUTTI_LOG_INFO,
        fmt::format("rank {} is linked to rank {} through {}", roster_.rank, connection_.peer,
                    untried_.front()));
    switchboard_.deliver(traffic_, std::move(connection_));
    return true;
  }

 private:
  static constexpr double max_test_seconds = 10;

  [[nodiscard]] const Descriptor& socket() const { return connection_.sockets.front().socket(); }

  // Returns whether the first untried transport has given its link, or has been given up.
  bool try_first(double time) {
    const std::string& name = untried_.front();
    if (name == "shm" || name == "tcp") {
      connection_.link = switchboard_.connect(traffic_, connection_.sockets);
      return true;
    }
    if (!negotiation_) {
      const auto open = [this, name] {
        return switchboard_.module_named(name).open(socket().get());
      };
      negotiation_.emplace(socket().get(), open,
                           std::min(switchboard_.settings_.silence / 2, max_test_seconds),
                           roster_.describe(roster_.rank));
    }
    if (!negotiation_->advance(time)) return false;
    connection_.link = negotiation_->take_link();
    if (!connection_.link) give_up(negotiation_->problem());
    negotiation_.reset();
    return true;
  }

  void give_up(const std::string& problem) {
    const std::string name = untried_.front();
    untried_.erase(untried_.begin());
    const std::string text =
        fmt::format("{} cannot link rank {} and rank {}", name, roster_.rank, connection_.peer);
    if (untried_.empty()) {
      throw Failure(TUTTI_SYSTEM_ERROR,
                    fmt::format("{}, and no other transport is allowed: {}", text, problem));
    }
    const bool first = switchboard_.given_up_.insert(name).second;
    log(switchboard_.settings_.verbosity, first ? TUTTI_LOG_WARN : TUTTI_LOG_INFO,
        fmt::format("{}, so they fall back to {}: {}", text, untried_.front(), problem));
  }

  Switchboard& switchboard_;
  const Roster& roster_;
  Traffic traffic_;
  Connection connection_;
  std::vector<std::string> untried_;
  Shortage shortage_;
  bool lacks_descriptors_ = false;
  bool was_refused_ = false;                // For too many descriptors in flight.
  std::optional<Negotiation> negotiation_;  // Destroyed before the sockets close.
};

Switchboard::Switchboard(Service& service, const Desk& desk, Courier& courier,
                         const Settings& settings)
    : service_(service), desk_(desk), courier_(courier), settings_(settings) {
  for (Tray& tray : trays_) tray.doorbell = make_doorbell();
}

// A rank that waits asks again and again, for each of its peers, so the requests are merged.
void Switchboard::request(Traffic traffic, int peer) {
  const std::lock_guard lock(mutex_);
  std::set<int>& requested = trays_[size_t(traffic)].requested;
  if (requested.empty()) service_.post(desk_, [=, this] { dial_requested(traffic); });
  requested.insert(peer);
}

void Switchboard::dial_requested(Traffic traffic) {
  std::unique_lock lock(mutex_);
  const std::set<int> peers = std::exchange(trays_[size_t(traffic)].requested, {});
  lock.unlock();
  for (const int peer : peers) {
    const std::vector<RailState>& rails = line(traffic, peer).rails;
    for (int rail = 0; rail < std::ssize(rails); ++rail) {
      if (rails[rail] == RailState::idle) dial(traffic, peer, rail);
    }
  }
}

void Switchboard::replace(int peer, LinkSerial broken) {
  service_.post(desk_, [=, this] {
    if (!is_current(Traffic::point_to_point, peer, broken)) return;
    start_generation(peer, broken.generation + 1);
    request(Traffic::point_to_point, peer);
  });
}

void Switchboard::on_replacement(std::function<void()> notify) {
  const std::lock_guard lock(mutex_);
  on_replacement_ = std::move(notify);
}

std::list<Connection> Switchboard::take_arrivals(Traffic traffic, uint32_t epoch) {
  const std::lock_guard lock(mutex_);
  Tray& tray = trays_[size_t(traffic)];
  std::list<Connection> taken;
  for (Connection& connection : std::exchange(tray.connections, {})) {
    (connection.serial.epoch <= epoch ? taken : tray.connections).push_back(std::move(connection));
  }
  tray.filled = !tray.connections.empty();
  return taken;
}

void Switchboard::renew(uint32_t epoch, std::span<const int> changed) {
  epoch_ = epoch;
  collective_shm_.reset();
  std::erase_if(lines_, [&](const auto& entry) {
    const auto [traffic, peer] = entry.first;
    return traffic == Traffic::collective || std::ranges::count(changed, peer) > 0;
  });
  const std::lock_guard lock(mutex_);
  for (const int peer : changed) linked_.erase(peer);
  for (const Traffic traffic : {Traffic::collective, Traffic::point_to_point}) {
    trays_[size_t(traffic)].connections.remove_if(
        [&](const Connection& one) { return !is_current(traffic, one.peer, one.serial); });
  }
}

bool Switchboard::is_current(Traffic traffic, int peer, LinkSerial serial) const {
  const auto found = lines_.find({traffic, peer});
  return found != lines_.end() && found->second.serial == serial;
}

std::set<int> Switchboard::linked_peers() const {
  const std::lock_guard lock(mutex_);
  return linked_;
}

Switchboard::Line& Switchboard::line(Traffic traffic, int peer) {
  Line& found = lines_[{traffic, peer}];
  if (found.rails.empty()) {
    found.serial.epoch = epoch_;
    found.rails.resize(desk_.roster().rails(peer));
    found.sockets.resize(found.rails.size());
  }
  return found;
}

void Switchboard::start_generation(int peer, uint32_t generation) {
  const uint32_t epoch = line(Traffic::point_to_point, peer).serial.epoch;
  lines_.erase({Traffic::point_to_point, peer});
  line(Traffic::point_to_point, peer).serial = {epoch, generation};
}

// A dial has no deadline of its own: whoever waits for the link watches the peer.
void Switchboard::dial(Traffic traffic, int peer, int rail) {
  line(traffic, peer).rails[rail] = RailState::dialling;
  const LinkSerial serial = line(traffic, peer).serial;
  const Request request{.purpose = Purpose::link,
                        .traffic = traffic,
                        .rail = uint8_t(rail),
                        .generation = serial.generation};
  courier_.send(peer, request, forever, [=, this](Outcome outcome) {
    if (!is_current(traffic, peer, serial)) return;
    RailState& state = line(traffic, peer).rails[rail];
    if (state != RailState::dialling) return;
    state = RailState::idle;
    if (outcome.reply.accepted) plug(traffic, peer, rail, std::move(outcome.socket));
  });
}

// When two dials cross, the lower rank's is the one that counts.
void Switchboard::serve(const Request& request, Channel channel, const Key& session_key) {
  const auto [traffic, peer, rail] = std::tuple(request.traffic, request.from, request.rail);
  const Descriptor& socket = channel.socket();
  // Another user gets no shared memory. Once it is turned away, it tries TCP.
  if (socket && !local_address(socket) && credentials_of(socket.get()).uid != geteuid()) {
    return Visit{std::move(channel)}.turn_away();
  }
  if (traffic > Traffic::point_to_point || rail >= desk_.roster().rails(peer)) return;
  if (traffic == Traffic::point_to_point &&
      request.generation > line(traffic, peer).serial.generation) {
    start_generation(peer, request.generation);
  }
  RailState& state = line(traffic, peer).rails[rail];
  const LinkSerial serial = line(traffic, peer).serial;
  const bool is_stale = request.generation != serial.generation ||
                        (traffic == Traffic::collective && request.standing.view.epoch != epoch_);
  // A dial repeats its request if a reset took the reply. This end may have sent on that connection
  // already, so the other end gets one that is closed, and treats it as any link that has broken.
  if (!is_stale && state == RailState::taken &&
      line(traffic, peer).accepted.contains(request.nonce)) {
    return service_.answer(desk_, std::move(channel), Frame(session_key, encode(Reply{true})));
  }
  const bool accepted = !is_stale && (state == RailState::idle ||
                                      (state == RailState::dialling && peer < desk_.roster().rank));
  const Frame frame(session_key, encode(Reply{accepted}));
  if (!accepted) return service_.answer(desk_, std::move(channel), frame);
  state = RailState::taken;
  line(traffic, peer).accepted.insert(request.nonce);
  service_.answer(desk_, std::move(channel), frame, [this, request, serial](Stream answered) {
    if (!is_current(request.traffic, request.from, serial)) return;
    plug(request.traffic, request.from, request.rail, std::move(answered));
  });
}

void Switchboard::plug(Traffic traffic, int peer, int rail, Stream socket) {
  Line& its = line(traffic, peer);
  its.rails[rail] = socket ? RailState::taken : RailState::idle;
  its.sockets[rail] = std::move(socket);
  if (!std::ranges::all_of(its.sockets, [](const Stream& one) { return bool(one); })) return;
  Connection connection{peer, its.serial, std::move(its.sockets)};
  {
    const std::lock_guard lock(mutex_);
    linked_.insert(peer);
  }
  service_.post(desk_, std::make_unique<Handshake>(*this, traffic, std::move(connection)));
}

std::unique_ptr<Link> Switchboard::connect(Traffic traffic, std::vector<Stream>& sockets) {
  std::vector<int> numbers(sockets.size());
  std::ranges::transform(sockets, numbers.begin(),
                         [](const Stream& one) { return one.socket().get(); });
  Stream& first = sockets.front();
  if (local_address(first.socket())) return make_tcp_transport()->connect(numbers);
  // Point-to-point links share no window, since one slow receiver must not hold up the others.
  const bool shares = traffic == Traffic::collective;
  std::unique_ptr<ShmTransport> own;
  std::unique_ptr<ShmTransport>& shm = shares ? collective_shm_ : own;
  if (!shm) {
    shm = make_shm_transport(
        {.single_copy = settings_.single_copy,
         .only_threads = first.is_in_process() && !(shares && may_link_by_socket())});
  }
  if (!first.is_in_process()) return shm->connect(numbers);
  return shm->connect_thread(first, trays_[size_t(traffic)].doorbell);
}

// Whether a shared-memory link to some peer would be made over a Unix socket.
bool Switchboard::may_link_by_socket() const {
  const Roster& roster = desk_.roster();
  for (int peer = 0; peer < roster.size(); ++peer) {
    const Card& lower = roster.card(std::min(roster.rank, peer));
    const Card& higher = roster.card(std::max(roster.rank, peer));
    if (peer == roster.rank || lower.host != higher.host) continue;
    if (!service_.serves(roster.card(peer)) || !prefer_shm(lower, higher)) return true;
  }
  return false;
}

Module& Switchboard::module_named(const std::string& name) {
  const std::vector<std::string>& own = desk_.roster().card(desk_.roster().rank).transports;
  std::unique_ptr<Module>& made = modules_[name];
  if (!made) made = make_module(*std::ranges::find(own, name, transport_name), settings_);
  return *made;
}

void Switchboard::deliver(Traffic traffic, Connection connection) {
  const std::lock_guard lock(mutex_);
  Tray& tray = trays_[size_t(traffic)];
  const bool is_replacement = connection.serial.generation > 0;
  tray.connections.push_back(std::move(connection));
  tray.filled = true;
  if (is_replacement && on_replacement_) on_replacement_();
  // One ring serves all the links of this turn, since each waking costs a look at every link.
  if (!std::exchange(tray.ring_is_due, true)) {
    service_.post(desk_, [&tray] {
      tray.ring_is_due = false;
      tray.doorbell->ring();
    });
  }
}

}  // namespace tutti
