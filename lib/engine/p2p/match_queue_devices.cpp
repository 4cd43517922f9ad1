// The part of a MatchQueue that deals with the GPUs' ends of transfers. device_end.hpp has the
// steps.
#include "lib/engine/p2p/match_queue.hpp"

namespace tutti {

// Returns false if the receive's stream may yet come, and the offer has to be matched again.
bool MatchQueue::grant(PendingRef receive, Unexpected& offer) {
  DeviceEnd* const end = receive->transfer->device_end;
  std::optional<Bytes> route =
      end != nullptr && offer.envelope.is_on_device ? end->answer_offer() : Bytes();
  if (!route) return false;
  // A receive that has sent a route cannot time out alone, since the sender may be streaming.
  receive->state = route->empty() ? State::granted : State::moving;
  receive->has_route = !route->empty();
  receive->still_since.reset();
  offer.stage = Stage::granted;
  receiving_.emplace(offer.number, receive);
  if (route->empty()) {
    send_control(Packet::grant, offer.number);
  } else {
    routes_.emplace_back(offer.number, *std::move(route));
  }
  return true;
}

void MatchQueue::take_back_route(Pending& receive) {
  if (std::exchange(receive.has_route, false)) receive.transfer->device_end->on_answer(false);
}

void MatchQueue::begin_streaming(uint64_t number) {
  const auto found = receiving_.find(number);
  if (found == receiving_.end() || !std::exchange(found->second->has_route, false)) {
    throw malformed_packet();
  }
  const Transfer& receive = *found->second->transfer;
  found->second->moved = receive.block.count;
  streaming_.push_back(number);
  receive.device_end->on_answer(true);
  pop_heads(receive.tag);
  match(receive.tag);
}

bool MatchQueue::poll_devices(Link& link) {
  for (const uint64_t tag : std::exchange(unanswered_tags_, {})) match(tag);
  bool moved = false;
  for (; !routes_.empty() && link.has_room(routes_.front().second.size()); moved = true) {
    link.send(signature_of(Packet::route, routes_.front().first), routes_.front().second,
              Lending::copy);
    routes_.pop_front();
  }
  const auto has_ended = [&](uint64_t number) {
    const PendingRef receive = receiving_.at(number);
    if (!receive->transfer->device_end->has_streamed()) return false;
    receiving_.erase(number);
    send_control(Packet::drop, number);
    finish(receive);
    return true;
  };
  return streaming_.remove_if(has_ended) > 0 || moved;
}

}  // namespace tutti
