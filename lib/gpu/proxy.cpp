#include "lib/gpu/proxy.hpp"

#include <cstring>

namespace tutti::device {
namespace {

using cuda::queue_slots;

// On the way, a payload follows its signature, which is put at the end of the slot's header.
constexpr size_t prefix_bytes = sizeof(uint64_t);
// The sender's own queue makes up for the one credit that may be held back.
constexpr uint32_t credits_worth_a_message = 2;

std::atomic_ref<uint64_t> field_of(Address slot, cuda::Field field) {
  return word(pinned_at<uint64_t>(slot)[field]);
}

std::atomic_ref<uint32_t> credit_of(const cuda::Queues& queues, size_t channel) {
  return word(*pinned_at<uint32_t>(queues.credits + channel * cuda::credit_stride));
}

}  // namespace

Proxy::Proxy(PeerLinks& links, const Topology& topology)
    : links_(links), geometry_(topology.geometry), peers_(topology.links.size()) {
  for (const int rank : topology.ranks) {
    if (rank == topology.own_rank) continue;
    Peer& peer = peers_[rank] = {&topology.links[rank]};
    if (peer.end->is_proxied) peer.channels.resize(geometry_.channels);
    for (size_t channel = 0; channel < peer.channels.size(); ++channel) {
      for (const cuda::Queues& queues : {peer.end->out, peer.end->in}) {
        credit_of(queues, channel) = 0;
        for (uint32_t slot = 0; slot < queue_slots; ++slot) {
          std::fill_n(pinned_at(queues.slots + offset_of(channel, slot)), cuda::header_bytes,
                      std::byte{0});
        }
      }
    }
  }
}

size_t Proxy::offset_of(size_t channel, uint32_t number) const {
  return (channel * queue_slots + number % queue_slots) * geometry_.slot_bytes;
}

bool Proxy::advance() {
  bool moved = links_.collect();
  for (Peer& peer : peers_) {
    if (peer.end == nullptr) continue;
    Link* const link = links_[proxy_link(peer.end->peer)];
    bool its = link != nullptr && receive(peer, *link);
    its |= send(peer);
    peer.news += its ? 1 : 0;
    moved |= its;
  }
  return moved;
}

void Proxy::announce() {
  for (Peer& peer : peers_) peer.owes_announcement = peer.end != nullptr && !peer.end->is_proxied;
}

Link* Proxy::link_for_sending(Peer& peer) {
  Link* const link = links_[proxy_link(peer.end->peer)];
  if (link == nullptr && !std::exchange(peer.is_requested, true))
    links_.request(proxy_link(peer.end->peer));
  return link;
}

// The kernel gets a slot back once its message needs this process no more.
bool Proxy::return_slots(Peer& peer, Link& link) const {
  if (link.busy()) link.flush();
  bool moved = false;
  for (size_t index = 0; index < peer.channels.size() && !link.busy(); ++index) {
    Channel& channel = peer.channels[index];
    if (std::exchange(channel.returned, channel.sent) == channel.sent) continue;
    credit_of(peer.end->out, index) = channel.sent;
    moved = true;
  }
  return moved;
}

bool Proxy::send(Peer& peer) {
  // If the lane falls idle first, the link still holds announcements that the peer has yet to read.
  if (Link* link = peer.owes_announcement ? link_for_sending(peer) : nullptr;
      link != nullptr && link->has_room(0)) {
    link->send(uint64_t(Kind::progress), {}, Lending::copy);
    peer.owes_announcement = false;
  }
  Link* const link = links_[proxy_link(peer.end->peer)];
  bool moved = link != nullptr && return_slots(peer, *link);
  // The channels take turns, until all of them in a row have had nothing.
  for (size_t idle = 0; idle < peer.channels.size();) {
    const Sending sending = send_next(peer, peer.next_channel);
    if (sending == Sending::no_room) break;
    moved |= sending == Sending::sent;
    idle = sending == Sending::sent ? 0 : idle + 1;
    peer.next_channel = (peer.next_channel + 1) % peer.channels.size();
  }
  if (moved) return_slots(peer, *link);
  return moved;
}

// Every message carries its channel's credit.
uint64_t Proxy::signature_for(Kind kind, Peer& peer, size_t index) {
  const uint32_t released = peer.channels[index].told = credit_of(peer.end->in, index);
  return uint64_t{released} << 32 | index << 8 | uint8_t(kind);
}

Proxy::Sending Proxy::send_next(Peer& peer, size_t index) {
  Channel& channel = peer.channels[index];
  const uint32_t number = channel.sent + 1;
  const Address slot = peer.end->out.slots + offset_of(index, number);
  const uint64_t low = field_of(slot, cuda::signature_low),
                 high = field_of(slot, cuda::signature_high);
  const uint64_t size = field_of(slot, cuda::payload_bytes);
  const bool is_due = low >> 32 == number && high >> 32 == number && size >> 32 == number &&
                      number - channel.acknowledged <= queue_slots;
  if (!is_due && credit_of(peer.end->in, index) - channel.told < credits_worth_a_message) {
    return Sending::nothing;
  }
  // A peer that has all its data may leave, and a credit behind that data would then keep the link
  // busy, and the slots from the kernel, for ever.
  const auto holds_slots = [](const Channel& its) { return its.returned != its.sent; };
  if (!is_due && std::ranges::any_of(peer.channels, holds_slots)) return Sending::nothing;
  Link* const link = link_for_sending(peer);
  const auto try_send = [&](Kind kind, std::span<const std::byte> bytes) {
    if (link == nullptr || !link->has_room(bytes.size())) return false;
    link->send(signature_for(kind, peer, index), bytes, Lending::copy);
    return true;
  };
  if (!is_due) return try_send(Kind::credit, {}) ? Sending::sent : Sending::no_room;

  const uint32_t bytes = uint32_t(size);
  const uint64_t signature = uint32_t(low) | high << 32;
  std::byte* const prefix = pinned_at(slot + cuda::header_bytes - prefix_bytes);
  std::memcpy(prefix, &signature, prefix_bytes);
  if (peer.end->out.direct == 0 || bytes < cuda::min_direct_bytes) {
    if (!try_send(Kind::message, {prefix, prefix_bytes + bytes})) return Sending::no_room;
  } else {
    if (!peer.has_sent_signature)
      peer.has_sent_signature = try_send(Kind::signature, {prefix, prefix_bytes});
    if (!peer.has_sent_signature || !link->has_room(bytes)) return Sending::no_room;
    link->send_from_device(signature_for(Kind::direct, peer, index),
                           peer.end->out.direct + offset_of(index, number), bytes);
    peer.has_sent_signature = false;
  }
  channel.sent = number;
  return Sending::sent;
}

bool Proxy::receive(Peer& peer, Link& link) {
  bool moved = false;
  while (const Message* message = link.peek()) {
    // A link may ask for a fetch even of no bytes.
    if (message->size == 0 && message->data == nullptr && link.fetch(nullptr) == nullptr) break;
    const bool is_progress = message->signature == uint64_t(Kind::progress) && message->size == 0;
    if (!is_progress && !take(peer, link, *message)) break;
    if (!link.release()) throw BadMessage(BadMessage::Kind::withdrawn, peer.end->peer);
    peer.news += 1;
    moved |= !is_progress;
  }
  return moved;
}

// Returns false if the message has not all come.
bool Proxy::take(Peer& peer, Link& link, const Message& message) {
  const auto kind = Kind(message.signature & 0xff);
  const size_t index = message.signature >> 8 & 0xffffff;
  if (index >= peer.channels.size() || kind > Kind::credit) throw Malformed();
  Channel& channel = peer.channels[index];
  const auto released = uint32_t(message.signature >> 32);
  if (released - channel.acknowledged > channel.sent - channel.acknowledged) throw Malformed();
  channel.acknowledged = released;
  if (kind == Kind::credit) return true;

  const uint32_t number = channel.received + 1;
  const size_t bytes = message.size - (kind == Kind::direct ? 0 : prefix_bytes);
  const bool is_direct = peer.end->in.direct != 0 && bytes >= cuda::min_direct_bytes;
  if (bytes > geometry_.max_payload_bytes || is_direct != (kind == Kind::direct) ||
      number - credit_of(peer.end->in, index) > queue_slots) {
    throw Malformed();
  }
  const Address slot = peer.end->in.slots + offset_of(index, number);
  std::byte* const prefix = pinned_at(slot + cuda::header_bytes - prefix_bytes);
  if (is_direct) {
    if (!link.fetch_to_device(peer.end->in.direct + offset_of(index, number))) return false;
  } else {
    const std::byte* const data = message.data != nullptr ? message.data : link.fetch(prefix);
    if (data == nullptr) return false;
    if (data != prefix) std::memcpy(prefix, data, message.size);
    if (kind == Kind::signature) return true;
  }
  uint64_t signature = 0;
  std::memcpy(&signature, prefix, prefix_bytes);
  field_of(slot, cuda::signature_low) = cuda::packet_of(signature, number);
  field_of(slot, cuda::signature_high) = cuda::packet_of(signature >> 32, number);
  field_of(slot, cuda::payload_bytes) = cuda::packet_of(bytes, number);
  channel.received = number;
  return true;
}

}  // namespace tutti::device
