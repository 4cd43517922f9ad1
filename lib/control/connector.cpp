#include "lib/control/connector.hpp"

#include <unistd.h>

#include "lib/control/link_handshake.hpp"

namespace tutti {

// A rank that waits asks again and again, for each of its peers, so the requests are merged.
void Connector::request(Traffic traffic, LinkId id) {
  const std::lock_guard lock(mutex_);
  std::set<LinkId>& requested = ready_[size_t(traffic)].requested;
  if (requested.empty()) context_.service.post(handler_, [=, this] { dial_requested(traffic); });
  requested.insert(id);
}

void Connector::dial_requested(Traffic traffic) {
  std::unique_lock lock(mutex_);
  const std::set<LinkId> ids = std::exchange(ready_[size_t(traffic)].requested, {});
  lock.unlock();
  for (const LinkId id : ids) {
    const std::vector<DialState>& states = pending(traffic, id).states;
    for (size_t connection = 0; connection < states.size(); ++connection) {
      if (states[connection] == DialState::idle) dial(traffic, id, connection);
    }
  }
}

void Connector::reconnect(int peer, LinkSerial broken) {
  context_.service.post(handler_, [=, this] {
    if (!is_current(Traffic::point_to_point, peer, broken)) return;
    start_generation(peer, broken.generation + 1);
    request(Traffic::point_to_point, peer);
  });
}

void Connector::on_reconnected(std::function<void()> notify) {
  const std::lock_guard lock(mutex_);
  on_reconnected_ = std::move(notify);
}

std::list<ReadyLink> Connector::take_ready(Traffic traffic, uint32_t epoch) {
  const std::lock_guard lock(mutex_);
  ReadyQueue& queue = ready_[size_t(traffic)];
  std::list<ReadyLink> taken;
  for (ReadyLink& ready : std::exchange(queue.links, {})) {
    (ready.serial.epoch <= epoch ? taken : queue.links).push_back(std::move(ready));
  }
  queue.is_filled = !queue.links.empty();
  return taken;
}

void Connector::on_new_epoch(uint32_t epoch, std::span<const int> changed) {
  epoch_ = epoch;
  std::erase_if(pending_, [&](const auto& entry) {
    const auto [traffic, id] = entry.first;
    return traffic != Traffic::point_to_point || std::ranges::count(changed, id.peer) > 0;
  });
  const std::lock_guard lock(mutex_);
  for (const int peer : changed) linked_.erase(peer);
  for (const Traffic traffic : {Traffic::collective, Traffic::point_to_point, Traffic::gpu}) {
    ready_[size_t(traffic)].links.remove_if(
        [&](const ReadyLink& one) { return !is_current(traffic, one.id, one.serial); });
  }
}

bool Connector::is_current(Traffic traffic, LinkId id, LinkSerial serial) const {
  const auto found = pending_.find({traffic, id});
  return found != pending_.end() && found->second.serial == serial;
}

std::set<int> Connector::linked_peers() const {
  const std::lock_guard lock(mutex_);
  return linked_;
}

LinkPath Connector::path_to(int peer) const {
  const std::lock_guard lock(mutex_);
  return paths_.contains(peer) ? paths_.at(peer) : LinkPath();
}

Connector::PendingLink& Connector::pending(Traffic traffic, LinkId id) {
  PendingLink& link = pending_[{traffic, id}];
  if (link.states.empty()) {
    link.serial.epoch = epoch_;
    link.states.resize(context_.roster().connections_to(id.peer));
    link.sockets.resize(link.states.size());
  }
  return link;
}

void Connector::start_generation(int peer, uint32_t generation) {
  const uint32_t epoch = pending(Traffic::point_to_point, peer).serial.epoch;
  pending_.erase({Traffic::point_to_point, peer});
  pending(Traffic::point_to_point, peer).serial = {epoch, generation};
}

// A dial has no timeout, because the lane that waits for the link has a watchdog on the peer.
void Connector::dial(Traffic traffic, LinkId id, uint8_t connection) {
  pending(traffic, id).states[connection] = DialState::dialling;
  const LinkSerial serial = pending(traffic, id).serial;
  const Request request{.purpose = Purpose::link,
                        .traffic = traffic,
                        .channel = static_cast<uint8_t>(id.channel),
                        .connection = connection,
                        .generation = serial.generation};
  rpc_client_.send(id.peer, request, forever, [=, this](RpcResult result) {
    if (!is_current(traffic, id, serial)) return;
    DialState& state = pending(traffic, id).states[connection];
    if (state != DialState::dialling) return;
    state = DialState::idle;
    if (result.reply.accepted) attach(traffic, id, connection, std::move(result.socket));
  });
}

// When two dials cross, the lower rank's counts.
void Connector::serve(const Request& request, Incoming incoming) {
  const Traffic traffic = request.traffic;
  const int peer = request.from;
  const LinkId id(peer, request.channel);
  const int connection = request.connection;
  // Another user gets no shared memory. Once it is rejected, it tries TCP.
  if (const Descriptor& socket = incoming.frames.socket();
      socket && !is_tcp(socket) && credentials_of(socket.get()).uid != geteuid()) {
    return incoming.reject();
  }
  const int channels = traffic == Traffic::point_to_point ? 1 : max_channels;
  if (traffic > Traffic::gpu || id.channel >= channels ||
      connection >= context_.roster().connections_to(peer)) {
    return;
  }
  if (traffic == Traffic::point_to_point &&
      request.generation > pending(traffic, id).serial.generation) {
    start_generation(peer, request.generation);
  }
  PendingLink& link = pending(traffic, id);
  DialState& state = link.states[connection];
  const bool is_fresh = request.generation == link.serial.generation &&
                        (traffic == Traffic::point_to_point || request.sender.view.epoch == epoch_);
  const bool is_wanted =
      state == DialState::idle || (state == DialState::dialling && peer < context_.rank);
  if (!is_fresh || !is_wanted) {
    // A dial repeats its request if a reset took the reply. This end may have sent data on the
    // first connection, so the peer gets one that is closed, and treats it as any broken link.
    const bool is_repeat =
        is_fresh && state == DialState::connected && link.accepted.contains(request.nonce);
    return context_.service.reply(handler_, std::move(incoming), encode(Reply{is_repeat}));
  }
  state = DialState::connected;
  link.accepted.insert(request.nonce);
  const auto then = [=, this, serial = link.serial](ByteStream socket) {
    if (is_current(traffic, id, serial)) attach(traffic, id, connection, std::move(socket));
  };
  context_.service.reply(handler_, std::move(incoming), encode(Reply{true}), then);
}

void Connector::attach(Traffic traffic, LinkId id, int connection, ByteStream socket) {
  PendingLink& link = pending(traffic, id);
  link.states[connection] = socket ? DialState::connected : DialState::idle;
  link.sockets[connection] = std::move(socket);
  if (!std::ranges::all_of(link.sockets, [](const ByteStream& one) { return bool(one); })) return;
  context_.service.post(handler_,
                        std::make_unique<LinkHandshake>(
                            *this, traffic, ReadyLink{id, link.serial, std::move(link.sockets)}));
  const std::lock_guard lock(mutex_);
  linked_.insert(id.peer);
}

void Connector::deliver(Traffic traffic, ReadyLink ready) {
  const std::lock_guard lock(mutex_);
  ReadyQueue& queue = ready_[size_t(traffic)];
  const bool is_reconnected = ready.serial.generation > 0;
  queue.links.push_back(std::move(ready));
  queue.is_filled = true;
  if (is_reconnected && on_reconnected_) on_reconnected_();
  // One ring serves all the links of this turn, since each waking makes the lane poll every link.
  if (std::exchange(queue.ring_is_due, true)) return;
  context_.service.post(handler_, [this, &queue, traffic] {
    queue.ring_is_due = false;
    context_.doorbell(traffic)->ring();
  });
}

}  // namespace tutti
