#include "lib/engine/p2p/match_queue.hpp"

#include "lib/os/invariant.hpp"

#include "lib/reduce/types.hpp"

namespace tutti {
namespace {

using Kind = Transfer::Kind;

// A peer that never stops sending must not keep the driver from its other peers.
constexpr int packets_per_turn = 32;

std::span<std::byte> bytes_of(const Transfer& transfer) {
  return {transfer.block.data, transfer.block.count * types[transfer.dtype].size};
}

Envelope envelope_of(const Transfer& send) {
  return {send.tag,   send.block.count, send.dtype,
          send.label, bytes_of(send),   send.device_end != nullptr};
}

std::string describe_contents(size_t count, tutti_dtype dtype, std::string_view label) {
  const std::string quoted = label.empty() ? "" : fmt::format(", label \"{}\"", printable(label));
  return fmt::format("{} x {}{}", count, types[dtype].name, quoted);
}

// The oldest entry with this key, or the end.
auto head(auto& queues, uint64_t tag) {
  const auto found = queues.lower_bound(tag);
  return found != queues.end() && found->first == tag ? found : queues.end();
}

// Copies the chunk to the start of `rest`, and releases it. Returns false if it has not all come.
bool take_chunk(Link& link, const Message& message, std::span<std::byte> rest) {
  const size_t size = message.size;
  if (size != std::min(rest.size(), chunk_bytes)) throw malformed_packet();
  const std::byte* data = message.data != nullptr ? message.data : link.fetch(rest.data());
  if (data == nullptr) return false;
  if (data != rest.data()) std::copy_n(data, size, rest.data());
  if (!link.release()) throw MatchQueue::Withdrawn();
  return true;
}

}  // namespace

std::string describe(const Transfer& transfer) {
  const std::string whom = fmt::format("rank {}, tag {}", transfer.peer, transfer.tag);
  if (transfer.kind == Kind::probe) return fmt::format("probe(from {})", whom);
  const bool sends = transfer.kind == Kind::send;
  return fmt::format("{}({}, {} {})", sends ? "send" : "recv",
                     describe_contents(transfer.block.count, transfer.dtype, transfer.label),
                     sends ? "to" : "from", whom);
}

MatchQueue::MatchQueue(int rank, int peer, const Finish& finish)
    : rank_(rank), peer_(peer), finish_(finish), pool_({.largest_required_pool_block = 1024}) {}

void MatchQueue::add(const Transfer& transfer, Work& work) {
  const bool sends = transfer.kind == Kind::send;
  const auto pending =
      pending_.insert(pending_.end(), {&transfer, &work, sends ? State::queued : State::waiting});
  if (!sends) {
    posted_.emplace(transfer.tag, pending);
  } else if (peer_ == rank_) {
    unexpected_.emplace(transfer.tag,
                        Unexpected{.envelope = envelope_of(transfer), .own_send = pending});
  } else {
    return queued_.push_back(pending);
  }
  match(transfer.tag);
}

bool MatchQueue::advance(Link& link) {
  // Credit arrives only when the link is read.
  bool moved = credit_ < eager_budget / 2 && !queued_.empty() && read(link);
  moved |= write(link);
  if (read(link)) {
    write(link);
    moved = true;
  }
  return moved;
}

bool MatchQueue::write(Link& link) {
  bool moved = finish_flushed(link);
  if (!unanswered_tags_.empty() || !routes_.empty() || !streaming_.empty())
    moved |= poll_devices(link);
  for (; !control_packets_.empty() && link.has_room(0);
       control_packets_.pop_front(), moved = true) {
    link.send(control_packets_.front(), {}, Lending::copy);
  }
  // A send ends when the link is no longer busy, and the peer may stop reading once it has that
  // message. So the next message waits until then, or it could keep the link busy for ever.
  for (; flushing_.empty() && control_packets_.empty() && announce_next(link); moved = true) {
    finish_flushed(link);
  }
  for (int sent = 0; !granted_.empty() && sent < packets_per_turn; ++sent, moved = true) {
    Pending& send = *granted_.front();
    if (const DeviceEnd* end = send.transfer->device_end; end && !end->is_set_aside()) break;
    const std::span rest = bytes_of(*send.transfer).subspan(send.moved);
    const std::span chunk = rest.first(std::min(rest.size(), chunk_bytes));
    if (!link.has_room(chunk.size())) break;
    link.send(signature_of(Packet::chunk, send.number), chunk,
              chunk.size() < min_lent_bytes ? Lending::copy : Lending::lend);
    send.moved += chunk.size();
    flowed_ = true;
    if (chunk.size() == rest.size()) flushing_.splice(flushing_.end(), granted_, granted_.begin());
  }
  if (moved) finish_flushed(link);
  if (must_flush_) must_flush_ = !control_packets_.empty() || !lost_.empty() || link.busy();
  return moved;
}

bool MatchQueue::finish_flushed(Link& link) {
  if (link.busy()) link.flush();
  if (flushing_.empty() || link.busy() || awaits_resume_) return false;
  for (; !flushing_.empty(); flushing_.pop_front()) finish(flushing_.front());
  return true;
}

// Returns credit, or else sends the next envelope.
bool MatchQueue::announce_next(Link& link) {
  if (eager_freed_ >= eager_budget / 4) {
    if (!link.has_room(0)) return false;
    link.send(signature_of(Packet::credit, eager_freed_), {}, Lending::copy);
    eager_held_ -= std::exchange(eager_freed_, 0);
    return true;
  }
  if (awaits_resume_) return false;
  if (!lost_.empty() && (queued_.empty() || lost_.front().number < queued_.front()->number)) {
    if (!announce(link, Packet::lost, {.tag = lost_.front().tag})) return false;
    lost_.pop_front();
    return true;
  }
  if (queued_.empty()) return false;

  const PendingRef send = queued_.front();
  Envelope envelope = envelope_of(*send->transfer);
  const bool eager = !envelope.is_on_device && envelope.data.size() <= max_eager_bytes &&
                     eager_cost(envelope.size()) <= credit_;
  if (!eager) envelope.data = {};
  if (!announce(link, eager ? Packet::eager : Packet::offer, envelope)) return false;
  send->number = announced_;
  send->state = eager ? State::flushing : State::offered;
  if (eager) {
    flushing_.splice(flushing_.end(), queued_, queued_.begin());
  } else {
    offered_.emplace(send->number, send);
    queued_.pop_front();
  }
  return true;
}

bool MatchQueue::announce(Link& link, Packet packet, const Envelope& envelope) {
  const size_t cost = packet == Packet::offer ? 0 : eager_cost(envelope.size());
  if (cost > credit_ || !link.has_room(envelope.size())) return false;
  std::byte* const slot = link.reserve(envelope.size());
  envelope.write(slot);
  link.send(signature_of(packet, ++announced_), {slot, envelope.size()}, Lending::copy);
  if (packet == Packet::offer) return true;
  credit_ -= cost;
  sent_[sent_end_++ % max_sent] = {announced_, envelope.tag};
  sent_count_ = std::min(sent_count_ + 1, max_sent);
  return true;
}

bool MatchQueue::read(Link& link, bool even_if_idle) {
  int packets = 0;
  for (; packets < packets_per_turn && (!idle() || needs_progress() || even_if_idle); ++packets) {
    const Message* message = link.peek();
    if (message == nullptr) break;
    const auto packet = static_cast<Packet>(message->signature & 0xff);
    if (packet == Packet::chunk) {
      if (!read_chunk(link, *message)) break;
      continue;
    }
    const std::byte* data = message->data != nullptr ? message->data : link.fetch(nullptr);
    if (data == nullptr) break;
    take_packet(packet, message->signature >> 8, {data, message->size});
    // Only chunks are lent.
    if (!link.release()) throw malformed_packet();
  }
  return packets > 0;
}

void MatchQueue::take_packet(Packet packet, uint64_t number, std::span<const std::byte> bytes) {
  if (packet == Packet::credit && number <= eager_budget - credit_) {
    credit_ += number;
  } else if (packet == Packet::resume) {
    resume(number);
  } else if (awaits_resume_) {
    throw malformed_packet();
  } else if (packet <= Packet::lost) {
    arrive(packet, number, bytes);
  } else if (packet == Packet::grant || packet == Packet::drop || packet == Packet::query ||
             packet == Packet::route) {
    answered(packet, number, bytes);
  } else if (packet == Packet::streams) {
    begin_streaming(number);
  } else if (packet == Packet::confirm) {
    confirmed(number);
  } else {
    if (packet != Packet::cancel) throw malformed_packet();
    cancelled(number);
  }
}

bool MatchQueue::read_chunk(Link& link, const Message& message) {
  const auto found = receiving_.find(message.signature >> 8);
  if (found == receiving_.end()) return keep_chunk(link, message);
  const PendingRef receive = found->second;
  const uint64_t tag = receive->transfer->tag;
  const std::span rest = bytes_of(*receive->transfer).subspan(receive->moved);
  const size_t size = message.size;
  receive->state = State::moving;
  take_back_route(*receive);
  if (!take_chunk(link, message, rest)) return false;

  const bool first = receive->moved == 0;
  receive->moved += size;
  flowed_ = true;
  if (first) pop_heads(tag);
  if (size == rest.size()) {
    receiving_.erase(found);
    finish(receive);
  }
  if (first) match(tag);
  return true;
}

// The size can be trusted, since it was that of one of this rank's own receives.
bool MatchQueue::keep_chunk(Link& link, const Message& message) {
  const auto offer = open_offers_.find(message.signature >> 8);
  if (offer == open_offers_.end()) throw malformed_packet();
  Unexpected& unexpected = offer->second->second;
  if (unexpected.stage != Stage::unclaimed) throw malformed_packet();
  unexpected.kept.resize(unexpected.envelope.count * types[unexpected.envelope.dtype].size);
  const size_t size = message.size;
  if (!take_chunk(link, message, std::span(unexpected.kept).subspan(unexpected.moved)))
    return false;
  flowed_ = true;
  unexpected.moved += size;
  if (unexpected.moved < unexpected.kept.size()) return true;
  unexpected.envelope.data = unexpected.kept;
  close_offer(unexpected, Stage::whole);
  match(unexpected.envelope.tag);
  return true;
}

void MatchQueue::arrive(Packet packet, uint64_t number, std::span<const std::byte> bytes) {
  const Envelope envelope = Envelope::read(packet, bytes);
  const uint64_t tag = envelope.tag;
  const size_t cost = packet == Packet::offer ? 0 : eager_cost(bytes.size());
  eager_held_ += cost;
  if (eager_held_ > eager_budget || number != ++arrived_) throw malformed_packet();
  if (packet == Packet::lost && !why_lost_) throw malformed_packet();

  const Stage stage = packet == Packet::eager   ? Stage::whole
                      : packet == Packet::offer ? Stage::offered
                                                : Stage::lost;
  const auto unexpected = unexpected_.emplace(
      tag, Unexpected{envelope, stage, number, cost, {}, decltype(Unexpected::storage)(&pool_)});
  if (packet == Packet::offer) open_offers_.emplace(number, unexpected);
  match(tag);
  // If the message was not matched, it is the last of its tag, and has to outlast the link's
  // message.
  if (head(unexpected_, tag) == unexpected_.end()) return;
  unexpected->second.storage.assign(bytes.begin(), bytes.end());
  unexpected->second.envelope = Envelope::read(packet, unexpected->second.storage);
}

// The answer may have crossed a cancellation.
void MatchQueue::answered(Packet packet, uint64_t number, std::span<const std::byte> route) {
  const auto offer = offered_.find(number);
  if (offer == offered_.end()) return;
  if (packet == Packet::query) return send_control(Packet::confirm, number);
  const PendingRef send = offer->second;
  if (packet == Packet::drop) {
    offered_.erase(offer);
    return finish(send);
  }
  if (std::exchange(send->state, State::moving) != State::offered) throw malformed_packet();
  flowed_ = true;
  DeviceEnd* const end = send->transfer->device_end;
  if (end != nullptr && end->take_route(route)) return send_control(Packet::streams, number);
  offered_.erase(offer);
  granted_.push_back(send);
}

// A confirmation serves only the receives and probes that are posted now.
void MatchQueue::confirmed(uint64_t number) {
  const auto change_stage = [&](Stage from, Stage to) {
    const auto offer = open_offers_.find(number);
    const bool changes = offer != open_offers_.end() && offer->second->second.stage == from;
    if (changes) offer->second->second.stage = to;
    return changes;
  };
  if (!change_stage(Stage::queried, Stage::confirmed)) return;
  match(open_offers_.at(number)->first);
  change_stage(Stage::confirmed, Stage::offered);
}

void MatchQueue::cancelled(uint64_t number) {
  const auto offer = open_offers_.find(number);
  if (offer == open_offers_.end()) return;
  const uint64_t tag = offer->second->first;
  consume(offer->second);
  if (const auto receive = receiving_.extract(number)) {
    receive.mapped()->state = State::waiting;
    take_back_route(*receive.mapped());
  }
  match(tag);
}

void MatchQueue::match(uint64_t tag) {
  while (true) {
    const auto posted = head(posted_, tag);
    const auto unexpected = head(unexpected_, tag);
    if (posted == posted_.end() || unexpected == unexpected_.end()) return;
    const PendingRef pending = posted->second;
    const Transfer& transfer = *pending->transfer;
    Unexpected& message = unexpected->second;
    if (message.stage >= Stage::granted) return;
    invariant(pending->state == State::waiting,
              "only a granted offer has a receive that has begun");

    const bool probes = transfer.kind == Kind::probe;
    const std::optional<Failure> failure = message.stage == Stage::lost ? why_lost_
                                           : probes                     ? std::nullopt
                                                    : compare(transfer, message.envelope);
    const bool is_offer = message.stage >= Stage::offered;
    if (is_offer && !probes && !failure) {
      if (!grant(pending, message)) unanswered_tags_.insert(tag);
      return;
    }
    // A probe or a mismatch cannot be taken back, and the send may have timed out long ago.
    if (is_offer && message.stage != Stage::confirmed) {
      if (std::exchange(message.stage, Stage::queried) == Stage::offered) {
        send_control(Packet::query, message.number);
      }
      return;
    }

    posted_.erase(posted);
    if (probes && !failure) {
      *transfer.probed_count = message.envelope.count;
      *transfer.probed_dtype = message.envelope.dtype;
    } else {
      if (is_offer) send_control(Packet::drop, message.number);
      if (!failure) std::ranges::copy(message.envelope.data, transfer.block.data);
      consume(unexpected);
    }
    finish(pending, failure ? &*failure : nullptr);
  }
}

// The first data of a granted offer has come.
void MatchQueue::pop_heads(uint64_t tag) {
  consume(head(unexpected_, tag));
  posted_.erase(head(posted_, tag));
}

void MatchQueue::consume(UnexpectedRef unexpected) {
  Unexpected& message = unexpected->second;
  if (message.stage >= Stage::offered) close_offer(message, Stage::lost);
  if (message.own_send) finish(*message.own_send);
  eager_freed_ += message.cost;
  unexpected_.erase(unexpected);
}

void MatchQueue::close_offer(Unexpected& unexpected, Stage stage) {
  open_offers_.erase(unexpected.number);
  if (std::exchange(unexpected.stage, stage) == Stage::unclaimed) --unclaimed_;
}

std::optional<Failure> MatchQueue::compare(const Transfer& receive, const Envelope& sent) const {
  if (receive.block.count == sent.count && receive.dtype == sent.dtype &&
      receive.label == sent.label) {
    return std::nullopt;
  }
  return Failure(
      TUTTI_MISMATCH,
      fmt::format("rank {} is in {}, but rank {} sent {}; the message is dropped", rank_,
                  describe(receive), peer_, describe_contents(sent.count, sent.dtype, sent.label)));
}

const Transfer* MatchQueue::expire(double time,
                                   const std::function<Failure(const Transfer&)>& timeout,
                                   bool is_draining) {
  // Data that is on its way may be behind that of other transfers, so any chunk counts for all.
  const bool flowed = std::exchange(flowed_, false);
  std::vector<uint64_t> tags;
  for (auto next = pending_.begin(); next != pending_.end();) {
    const PendingRef pending = next++;
    const bool is_untimed = pending->transfer->timeout_from_wait && !is_draining &&
                            pending->work->waiter() != Work::Waiter::unlimited;
    if (!pending->still_since || is_untimed || (flowed && pending->state >= State::granted))
      pending->still_since = time;
    if (time - *pending->still_since < pending->transfer->timeout) continue;
    if (pending->state == State::moving) return pending->transfer;
    tags.push_back(pending->transfer->tag);
    // An eager message cannot be taken back, and needs nothing more of its caller's.
    const std::optional failure = pending->state == State::flushing
                                      ? std::nullopt
                                      : std::optional(timeout(*pending->transfer));
    abandon(pending);
    finish(pending, failure ? &*failure : nullptr);
  }
  for (const uint64_t tag : tags) match(tag);
  return nullptr;
}

std::optional<MatchQueue::Stall> MatchQueue::find_stall() const {
  std::optional<Stall> found;
  for (const Pending& pending : pending_) {
    if (!pending.still_since || (found && !pending.work->is_awaited())) continue;
    found = {pending.transfer, *pending.still_since, pending.work->is_awaited()};
    if (found->blocks) break;
  }
  return found;
}

void MatchQueue::abandon(PendingRef pending) {
  const uint64_t tag = pending->transfer->tag;
  const auto erase_one = [tag](auto& queues, auto is_it) {
    queues.erase(std::find_if(queues.lower_bound(tag), queues.end(), is_it));
  };
  if (pending->state == State::granted) {
    Unexpected& offer = head(unexpected_, tag)->second;
    offer.stage = Stage::unclaimed;
    ++unclaimed_;
    receiving_.erase(offer.number);
  }
  if (pending->state >= State::waiting) {
    erase_one(posted_, [&](const auto& posted) { return posted.second == pending; });
  } else if (pending->state == State::offered) {
    offered_.erase(pending->number);
    send_control(Packet::cancel, pending->number);
  } else if (pending->state == State::flushing) {
    flushing_.remove(pending);
    must_flush_ = true;
  } else if (peer_ == rank_) {
    erase_one(unexpected_,
              [&](const auto& unexpected) { return unexpected.second.own_send == pending; });
  } else {
    queued_.erase(std::ranges::find(queued_, pending));
  }
}

// No transfer waits for an answer to a cancel, a drop or a resume, so those ask for a flush.
void MatchQueue::send_control(Packet packet, uint64_t number) {
  control_packets_.push_back(signature_of(packet, number));
  must_flush_ |= packet == Packet::cancel || packet == Packet::drop || packet == Packet::resume;
}

void MatchQueue::finish(PendingRef pending, const Failure* failure) {
  const Pending ended = *pending;
  pending_.erase(pending);
  finish_(*ended.transfer, *ended.work, failure);
}

}  // namespace tutti
