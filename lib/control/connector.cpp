#include "lib/control/connector.hpp"

#include <unistd.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "lib/control/module_handshake.hpp"
#include "lib/control/transports.hpp"
#include "lib/modules/loader.hpp"
#include "lib/os/log.hpp"
#include "transports/tcp/tcp.hpp"

namespace tutti {
namespace {

// This runs in the caller's init or split, which a moment's shortage of descriptors must not fail.
std::shared_ptr<const Doorbell> make_doorbell() {
  constexpr double retry_seconds = 1;
  for (Shortage shortage;; std::this_thread::sleep_for(as_duration(max_sleep_seconds / 4))) {
    try {
      return std::make_shared<const Doorbell>();
    } catch (const SystemFailure& failure) {
      if (!shortage.should_retry(failure, now(), retry_seconds)) throw;
    }
  }
}

}  // namespace

// Tries the transports that two ranks have in common, until one of them gives a link.
class Connector::Handshake final : public Task {
 public:
  Handshake(Connector& connector, Traffic traffic, ReadyLink ready)
      : connector_(connector),
        roster_(connector.handler_.roster()),
        traffic_(traffic),
        ready_link_(std::move(ready)),
        untried_(transports_between(roster_.card(std::min(roster_.rank, ready_link_.peer)),
                                    roster_.card(std::max(roster_.rank, ready_link_.peer)))) {
    if (untried_.back() == "shm" && local_address(socket())) untried_.back() = "tcp";
  }

  [[nodiscard]] pollfd entry() const override {
    // The peer's descriptors stay in the socket until there is room for them, and keep it readable.
    if (lacks_descriptors_) return {-1, 0, 0};
    return handshake_ ? handshake_->entry() : ready_link_.sockets.front().entry(POLLIN);
  }

  // While the kernel refuses descriptors in flight, one handshake tries for all.
  [[nodiscard]] bool wants_tick(double time) const override {
    return !was_refused_ || connector_.refused_at_ != time;
  }

  bool advance(double time) override {
    if (!connector_.is_current(traffic_, ready_link_.peer, ready_link_.serial)) return true;
    lacks_descriptors_ = was_refused_ = false;
    try {
      while (!ready_link_.link && try_first(time)) continue;
      const bool done = ready_link_.link && ready_link_.link->handshake();
      shortage_.end(time);
      if (!done) return false;
    } catch (const SystemFailure& failure) {
      if (!shortage_.should_retry(failure, time, connector_.handler_.shortage_timeout(failure)))
        throw;
      was_refused_ = failure.in_flight();
      lacks_descriptors_ = !was_refused_;
      if (was_refused_) connector_.refused_at_ = time;
      return false;
    } catch (const Failure& failure) {
      // Whoever needs the link will find out what became of the peer. But a TCP connection may have
      // been reset under a peer that lives, so the lane gets a link that closes at its first use.
      if (failure.status() == TUTTI_PEER_LOST) {
        if (!local_address(socket())) return true;
        connector_.deliver(traffic_, {ready_link_.peer,
                                      ready_link_.serial,
                                      {},
                                      make_tcp_transport()->connect(std::array{-1})});
        return true;
      }
      if (ready_link_.serial.generation == 0) throw;
      // The path has broken since the first link, which fails only this pair's messages.
      connector_.deliver(traffic_, {ready_link_.peer, ready_link_.serial, {}, {}, failure.what()});
      return true;
    }
    log(connector_.settings_.verbosity, TUTTI_LOG_INFO,
        fmt::format("rank {} is linked to rank {} through {}", roster_.rank, ready_link_.peer,
                    untried_.front()));
    connector_.deliver(traffic_, std::move(ready_link_));
    return true;
  }

 private:
  static constexpr double max_test_seconds = 10;

  [[nodiscard]] const Descriptor& socket() const { return ready_link_.sockets.front().socket(); }

  // Returns whether the first untried transport has given its link, or has been given up.
  bool try_first(double time) {
    const std::string& name = untried_.front();
    if (name == "shm" || name == "tcp") {
      ready_link_.link = connector_.connect(traffic_, ready_link_.sockets);
      return true;
    }
    if (!handshake_) {
      const auto open = [this, name] { return connector_.module_named(name).open(socket().get()); };
      handshake_.emplace(socket().get(), open,
                         std::min(connector_.settings_.silence / 2, max_test_seconds),
                         roster_.describe(roster_.rank));
    }
    if (!handshake_->advance(time)) return false;
    ready_link_.link = handshake_->take_link();
    if (!ready_link_.link) give_up(handshake_->problem());
    handshake_.reset();
    return true;
  }

  void give_up(const std::string& problem) {
    const std::string name = untried_.front();
    untried_.erase(untried_.begin());
    const std::string text =
        fmt::format("{} cannot link rank {} and rank {}", name, roster_.rank, ready_link_.peer);
    if (untried_.empty()) {
      throw Failure(TUTTI_SYSTEM_ERROR,
                    fmt::format("{}, and no other transport is allowed: {}", text, problem));
    }
    const bool first = connector_.given_up_.insert(name).second;
    log(connector_.settings_.verbosity, first ? TUTTI_LOG_WARN : TUTTI_LOG_INFO,
        fmt::format("{}, so they fall back to {}: {}", text, untried_.front(), problem));
  }

  Connector& connector_;
  const Roster& roster_;
  Traffic traffic_;
  ReadyLink ready_link_;
  std::vector<std::string> untried_;
  Shortage shortage_;
  bool lacks_descriptors_ = false;
  bool was_refused_ = false;                  // For too many descriptors in flight.
  std::optional<ModuleHandshake> handshake_;  // Destroyed before the sockets close.
};

Connector::Connector(Service& service, const Handler& handler, RpcClient& rpc_client,
                     const Settings& settings)
    : service_(service), handler_(handler), rpc_client_(rpc_client), settings_(settings) {
  for (ReadyQueue& queue : ready_) queue.doorbell = make_doorbell();
}

// A rank that waits asks again and again, for each of its peers, so the requests are merged.
void Connector::request(Traffic traffic, int peer) {
  const std::lock_guard lock(mutex_);
  std::set<int>& requested = ready_[size_t(traffic)].requested;
  if (requested.empty()) service_.post(handler_, [=, this] { dial_requested(traffic); });
  requested.insert(peer);
}

void Connector::dial_requested(Traffic traffic) {
  std::unique_lock lock(mutex_);
  const std::set<int> peers = std::exchange(ready_[size_t(traffic)].requested, {});
  lock.unlock();
  for (const int peer : peers) {
    const std::vector<RailState>& rails = pending(traffic, peer).rails;
    for (int rail = 0; rail < std::ssize(rails); ++rail) {
      if (rails[rail] == RailState::idle) dial(traffic, peer, rail);
    }
  }
}

void Connector::replace(int peer, LinkSerial broken) {
  service_.post(handler_, [=, this] {
    if (!is_current(Traffic::point_to_point, peer, broken)) return;
    start_generation(peer, broken.generation + 1);
    request(Traffic::point_to_point, peer);
  });
}

void Connector::on_replacement(std::function<void()> notify) {
  const std::lock_guard lock(mutex_);
  on_replacement_ = std::move(notify);
}

std::list<ReadyLink> Connector::take_ready(Traffic traffic, uint32_t epoch) {
  const std::lock_guard lock(mutex_);
  ReadyQueue& queue = ready_[size_t(traffic)];
  std::list<ReadyLink> taken;
  for (ReadyLink& ready : std::exchange(queue.connections, {})) {
    (ready.serial.epoch <= epoch ? taken : queue.connections).push_back(std::move(ready));
  }
  queue.filled = !queue.connections.empty();
  return taken;
}

void Connector::renew(uint32_t epoch, std::span<const int> changed) {
  epoch_ = epoch;
  collective_shm_.reset();
  std::erase_if(pending_, [&](const auto& entry) {
    const auto [traffic, peer] = entry.first;
    return traffic == Traffic::collective || std::ranges::count(changed, peer) > 0;
  });
  const std::lock_guard lock(mutex_);
  for (const int peer : changed) linked_.erase(peer);
  for (const Traffic traffic : {Traffic::collective, Traffic::point_to_point}) {
    ready_[size_t(traffic)].connections.remove_if(
        [&](const ReadyLink& one) { return !is_current(traffic, one.peer, one.serial); });
  }
}

bool Connector::is_current(Traffic traffic, int peer, LinkSerial serial) const {
  const auto found = pending_.find({traffic, peer});
  return found != pending_.end() && found->second.serial == serial;
}

std::set<int> Connector::linked_peers() const {
  const std::lock_guard lock(mutex_);
  return linked_;
}

Connector::PendingLink& Connector::pending(Traffic traffic, int peer) {
  PendingLink& found = pending_[{traffic, peer}];
  if (found.rails.empty()) {
    found.serial.epoch = epoch_;
    found.rails.resize(handler_.roster().rails(peer));
    found.sockets.resize(found.rails.size());
  }
  return found;
}

void Connector::start_generation(int peer, uint32_t generation) {
  const uint32_t epoch = pending(Traffic::point_to_point, peer).serial.epoch;
  pending_.erase({Traffic::point_to_point, peer});
  pending(Traffic::point_to_point, peer).serial = {epoch, generation};
}

// A dial has no deadline of its own: whoever waits for the link watches the peer.
void Connector::dial(Traffic traffic, int peer, int rail) {
  pending(traffic, peer).rails[rail] = RailState::dialling;
  const LinkSerial serial = pending(traffic, peer).serial;
  const Request request{.purpose = Purpose::link,
                        .traffic = traffic,
                        .rail = uint8_t(rail),
                        .generation = serial.generation};
  rpc_client_.send(peer, request, forever, [=, this](RpcResult outcome) {
    if (!is_current(traffic, peer, serial)) return;
    RailState& state = pending(traffic, peer).rails[rail];
    if (state != RailState::dialling) return;
    state = RailState::idle;
    if (outcome.reply.accepted) attach(traffic, peer, rail, std::move(outcome.socket));
  });
}

// When two dials cross, the lower rank's is the one that counts.
void Connector::serve(const Request& request, FrameStream frames, const Key& session_key) {
  const auto [traffic, peer, rail] = std::tuple(request.traffic, request.from, request.rail);
  const Descriptor& socket = frames.socket();
  // Another user gets no shared memory. Once it is turned away, it tries TCP.
  if (socket && !local_address(socket) && credentials_of(socket.get()).uid != geteuid()) {
    return Incoming{std::move(frames)}.reject();
  }
  if (traffic > Traffic::point_to_point || rail >= handler_.roster().rails(peer)) return;
  if (traffic == Traffic::point_to_point &&
      request.generation > pending(traffic, peer).serial.generation) {
    start_generation(peer, request.generation);
  }
  RailState& state = pending(traffic, peer).rails[rail];
  const LinkSerial serial = pending(traffic, peer).serial;
  const bool is_stale = request.generation != serial.generation ||
                        (traffic == Traffic::collective && request.sender.view.epoch != epoch_);
  // A dial repeats its request if a reset took the reply. This end may have sent on that connection
  // already, so the other end gets one that is closed, and treats it as any link that has broken.
  if (!is_stale && state == RailState::taken &&
      pending(traffic, peer).accepted.contains(request.nonce)) {
    return service_.answer(handler_, std::move(frames), Frame(session_key, encode(Reply{true})));
  }
  const bool accepted =
      !is_stale &&
      (state == RailState::idle || (state == RailState::dialling && peer < handler_.roster().rank));
  const Frame frame(session_key, encode(Reply{accepted}));
  if (!accepted) return service_.answer(handler_, std::move(frames), frame);
  state = RailState::taken;
  pending(traffic, peer).accepted.insert(request.nonce);
  service_.answer(handler_, std::move(frames), frame, [this, request, serial](ByteStream answered) {
    if (!is_current(request.traffic, request.from, serial)) return;
    attach(request.traffic, request.from, request.rail, std::move(answered));
  });
}

void Connector::attach(Traffic traffic, int peer, int rail, ByteStream socket) {
  PendingLink& its = pending(traffic, peer);
  its.rails[rail] = socket ? RailState::taken : RailState::idle;
  its.sockets[rail] = std::move(socket);
  if (!std::ranges::all_of(its.sockets, [](const ByteStream& one) { return bool(one); })) return;
  ReadyLink ready{peer, its.serial, std::move(its.sockets)};
  {
    const std::lock_guard lock(mutex_);
    linked_.insert(peer);
  }
  service_.post(handler_, std::make_unique<Handshake>(*this, traffic, std::move(ready)));
}

std::unique_ptr<Link> Connector::connect(Traffic traffic, std::vector<ByteStream>& sockets) {
  std::vector<int> numbers(sockets.size());
  std::ranges::transform(sockets, numbers.begin(),
                         [](const ByteStream& one) { return one.socket().get(); });
  ByteStream& first = sockets.front();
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
  return shm->connect_thread(first, ready_[size_t(traffic)].doorbell);
}

// Whether a shared-memory link to some peer would be made over a Unix socket.
bool Connector::may_link_by_socket() const {
  const Roster& roster = handler_.roster();
  for (int peer = 0; peer < roster.size(); ++peer) {
    const Card& lower = roster.card(std::min(roster.rank, peer));
    const Card& higher = roster.card(std::max(roster.rank, peer));
    if (peer == roster.rank || lower.host != higher.host) continue;
    if (!service_.serves(roster.card(peer)) || !prefer_shm(lower, higher)) return true;
  }
  return false;
}

Module& Connector::module_named(const std::string& name) {
  const std::vector<std::string>& own = handler_.roster().card(handler_.roster().rank).transports;
  std::unique_ptr<Module>& made = modules_[name];
  if (!made) made = make_module(*std::ranges::find(own, name, transport_name), settings_);
  return *made;
}

void Connector::deliver(Traffic traffic, ReadyLink ready) {
  const std::lock_guard lock(mutex_);
  ReadyQueue& queue = ready_[size_t(traffic)];
  const bool is_replacement = ready.serial.generation > 0;
  queue.connections.push_back(std::move(ready));
  queue.filled = true;
  if (is_replacement && on_replacement_) on_replacement_();
  // One ring serves all the links of this turn, since each waking costs a look at every link.
  if (!std::exchange(queue.ring_is_due, true)) {
    service_.post(handler_, [&queue] {
      queue.ring_is_due = false;
      queue.doorbell->ring();
    });
  }
}

}  // namespace tutti
