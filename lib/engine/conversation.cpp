#include "lib/engine/conversation.hpp"

#include <algorithm>
#include <utility>

#include "lib/base/log.hpp"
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
  return {send.tag, send.block.count, send.dtype, send.label, bytes_of(send)};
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

}  // namespace

std::string describe(const Transfer& transfer) {
  const std::string whom = fmt::format("rank {}, tag {}", transfer.peer, transfer.tag);
  if (transfer.kind == Kind::probe) return fmt::format("probe(from {})", whom);
  const bool sends = transfer.kind == Kind::send;
  return fmt::format("{}({}, {} {})", sends ? "send" : "recv",
                     describe_contents(transfer.block.count, transfer.dtype, transfer.label),
                     sends ? "to" : "from", whom);
}

Conversation::Conversation(int rank, int peer, const Finish& finish)
    : rank_(rank), peer_(peer), finish_(finish), pool_({.largest_required_pool_block = 1024}) {}

void Conversation::add(const Transfer& transfer, Work& work) {
  const bool sends = transfer.kind == Kind::send;
  const auto task =
      tasks_.insert(tasks_.end(), {&transfer, &work, sends ? State::queued : State::waiting});
  if (!sends) {
    askers_.emplace(transfer.tag, task);
  } else if (peer_ == rank_) {
    arrivals_.emplace(transfer.tag, Arrival{.envelope = envelope_of(transfer), .own_send = task});
  } else {
    return queued_.push_back(task);
  }
  match(transfer.tag);
}

bool Conversation::advance(Link& link) {
  // Credit comes only to one who reads.
  bool moved = credit_ < eager_budget / 2 && !queued_.empty() && read(link);
  moved |= write(link);
  if (!idle() && read(link)) {
    write(link);
    moved = true;
  }
  return moved;
}

bool Conversation::write(Link& link) {
  bool moved = false;
  for (; !signals_.empty() && link.has_room(0); signals_.pop_front(), moved = true) {
    const Signal& signal = signals_.front();
    link.send(signal.signature, {}, Lending::copy);
    if (signal.then_fail) finish(signal.then_fail->first, &signal.then_fail->second);
  }
  for (; !queued_.empty() && announce(link, queued_.front()); moved = true) queued_.pop_front();
  for (int sent = 0; !granted_.empty() && sent < packets_per_turn; ++sent, moved = true) {
    Task& send = *granted_.front();
    const std::span rest = bytes_of(*send.transfer).subspan(send.moved);
    const std::span chunk = rest.first(std::min(rest.size(), chunk_bytes));
    if (!link.has_room(chunk.size())) break;
    link.send(signature_of(Packet::chunk, send.number), chunk, Lending::lend);
    send.moved += chunk.size();
    flowed_ = true;
    if (chunk.size() == rest.size()) flushing_.splice(flushing_.end(), granted_, granted_.begin());
  }

  if (link.busy()) link.flush();
  for (; !flushing_.empty() && !link.busy(); flushing_.pop_front(), moved = true) {
    finish(flushing_.front());
  }
  return moved;
}

bool Conversation::announce(Link& link, TaskRef send) {
  Envelope envelope = envelope_of(*send->transfer);
  const size_t cost = eager_cost(envelope.size());
  const bool eager = envelope.data.size() <= max_eager_bytes && cost <= credit_;
  if (!eager) envelope.data = {};
  if (!signals_.empty() || !link.has_room(envelope.size())) return false;
  envelope.write(link.reserve(envelope.size()));
  send->number = eager ? 0 : ++offers_;
  link.commit(signature_of(eager ? Packet::eager : Packet::offer, send->number));
  send->state = eager ? State::moving : State::offered;
  if (eager) {
    credit_ -= cost;
    flushing_.push_back(send);
  } else {
    offered_.emplace(send->number, send);
  }
  return true;
}

bool Conversation::read(Link& link) {
  int packets = 0;
  for (; packets < packets_per_turn && !idle(); ++packets) {
    const Message* message = link.peek();
    if (message == nullptr) {
      for (; !doubtful_.empty(); ++packets)
        match(doubtful_.extract(doubtful_.begin()).value(), true);
      break;
    }
    const auto packet = static_cast<Packet>(message->signature & 0xff);
    const uint64_t number = message->signature >> 8;
    if (packet == Packet::chunk) {
      if (!read_chunk(link, *message)) break;
      continue;
    }
    const std::byte* data = message->data != nullptr ? message->data : link.fetch(nullptr);
    if (data == nullptr) break;
    if (packet == Packet::eager || packet == Packet::offer) {
      arrive(packet, number, {data, message->size});
    } else if (packet == Packet::grant || packet == Packet::drop) {
      answered(packet, number);
    } else if (packet == Packet::cancel) {
      cancelled(number);
    } else if (packet == Packet::credit && number <= eager_budget - credit_) {
      credit_ += number;
    } else {
      throw malformed_packet();
    }
    // Only chunks are lent.
    if (!link.release()) throw malformed_packet();
  }
  return packets > 0;
}

bool Conversation::read_chunk(Link& link, const Message& message) {
  const auto found = receiving_.find(message.signature >> 8);
  if (found == receiving_.end()) throw malformed_packet();
  const TaskRef receive = found->second;
  const uint64_t tag = receive->transfer->tag;
  const std::span rest = bytes_of(*receive->transfer).subspan(receive->moved);
  const size_t size = message.size;
  if (size != std::min(rest.size(), chunk_bytes)) throw malformed_packet();
  const std::byte* data = message.data != nullptr ? message.data : link.fetch(rest.data());
  if (data == nullptr) return false;
  if (data != rest.data()) std::copy_n(data, size, rest.data());
  if (!link.release()) throw Withdrawn();

  const bool first = receive->moved == 0;
  receive->moved += size;
  flowed_ = true;
  if (first) {
    consume(head(arrivals_, tag));
    askers_.erase(head(askers_, tag));
  }
  if (size == rest.size()) {
    receiving_.erase(found);
    finish(receive);
  }
  if (first) match(tag);
  return true;
}

void Conversation::arrive(Packet packet, uint64_t number, std::span<const std::byte> bytes) {
  const Envelope envelope = Envelope::read(packet, bytes);
  const uint64_t tag = envelope.tag;
  if (packet == Packet::eager) eager_held_ += eager_cost(bytes.size());
  if (eager_held_ > eager_budget || open_offers_.contains(number)) throw malformed_packet();

  const auto arrival = arrivals_.emplace(
      tag, Arrival{.envelope = envelope, .storage = decltype(Arrival::storage)(&pool_)});
  if (packet == Packet::offer) {
    arrival->second.offer = number;
    open_offers_.emplace(number, arrival);
  }
  match(tag);
  // If it is still there, it is the last of its tag, and has to outlast the link's message.
  if (head(arrivals_, tag) == arrivals_.end()) return;
  arrival->second.storage.assign(bytes.begin(), bytes.end());
  arrival->second.envelope = Envelope::read(packet, arrival->second.storage);
}

// The answer may have crossed a cancellation.
void Conversation::answered(Packet packet, uint64_t number) {
  const auto offer = offered_.extract(number);
  if (offer.empty()) return;
  if (packet == Packet::drop) return finish(offer.mapped());
  offer.mapped()->state = State::moving;
  flowed_ = true;
  granted_.push_back(offer.mapped());
}

void Conversation::cancelled(uint64_t number) {
  const auto offer = open_offers_.find(number);
  if (offer == open_offers_.end()) return;
  const uint64_t tag = offer->second->first;
  consume(offer->second);
  if (const auto receive = receiving_.extract(number)) receive.mapped()->state = State::waiting;
  match(tag);
}

void Conversation::match(uint64_t tag, bool link_is_drained) {
  while (true) {
    const auto asker = head(askers_, tag);
    const auto arrival = head(arrivals_, tag);
    if (asker == askers_.end() || arrival == arrivals_.end()) return;
    const TaskRef task = asker->second;
    if (task->state == State::moving) return;
    const Transfer& transfer = *task->transfer;
    const Envelope& envelope = arrival->second.envelope;
    const std::optional<uint64_t> offer = arrival->second.offer;

    const bool probes = transfer.kind == Kind::probe;
    const std::optional<Failure> mismatch = probes ? std::nullopt : compare(transfer, envelope);
    if (offer && (probes || mismatch) && !link_is_drained) return void(doubtful_.insert(tag));
    if (probes) {
      *transfer.probed_count = envelope.count;
      *transfer.probed_dtype = envelope.dtype;
      askers_.erase(asker);
      finish(task);
      continue;
    }
    task->state = State::moving;
    task->still_since.reset();
    if (offer && !mismatch) {
      receiving_.emplace(*offer, task);
      return signals_.push_back({signature_of(Packet::grant, *offer)});
    }
    if (!mismatch) std::copy_n(envelope.data.data(), envelope.data.size(), transfer.block.data);
    askers_.erase(asker);
    consume(arrival);
    if (offer) {
      signals_.push_back({signature_of(Packet::drop, *offer), std::pair(task, *mismatch)});
    } else {
      finish(task, mismatch ? &*mismatch : nullptr);
    }
  }
}

void Conversation::consume(ArrivalRef arrival) {
  const Arrival& message = arrival->second;
  if (message.offer) {
    open_offers_.erase(*message.offer);
  } else if (message.own_send) {
    finish(*message.own_send);
  } else {
    eager_freed_ += eager_cost(message.envelope.size());
  }
  if (eager_freed_ >= eager_budget / 4) {
    signals_.push_back({signature_of(Packet::credit, eager_freed_)});
    eager_held_ -= std::exchange(eager_freed_, 0);
  }
  arrivals_.erase(arrival);
}

std::optional<Failure> Conversation::compare(const Transfer& receive, const Envelope& sent) const {
  if (receive.block.count == sent.count && receive.dtype == sent.dtype &&
      receive.label == sent.label) {
    return std::nullopt;
  }
  return Failure(
      TUTTI_MISMATCH,
      fmt::format("rank {} is in {}, but rank {} sent {}; the message is dropped", rank_,
                  describe(receive), peer_, describe_contents(sent.count, sent.dtype, sent.label)));
}

const Transfer* Conversation::expire(double time,
                                     const std::function<Failure(const Transfer&)>& timeout) {
  // Data that is on its way may be behind that of other transfers, so any chunk counts for all.
  const bool flowed = std::exchange(flowed_, false);
  for (auto next = tasks_.begin(); next != tasks_.end();) {
    const TaskRef task = next++;
    if (!task->still_since || (flowed && task->state == State::moving)) task->still_since = time;
    if (time - *task->still_since < task->transfer->timeout) continue;
    if (task->state == State::moving) return task->transfer;
    const Failure failure = timeout(*task->transfer);
    withdraw(task);
    finish(task, &failure);
  }
  return nullptr;
}

void Conversation::withdraw(TaskRef task) {
  const auto erase_one = [tag = task->transfer->tag](auto& queues, auto is_it) {
    queues.erase(std::find_if(queues.lower_bound(tag), queues.end(), is_it));
  };
  if (task->state == State::waiting) {
    erase_one(askers_, [&](const auto& asker) { return asker.second == task; });
  } else if (task->state == State::offered) {
    offered_.erase(task->number);
    signals_.push_back({signature_of(Packet::cancel, task->number)});
  } else if (peer_ == rank_) {
    erase_one(arrivals_, [&](const auto& arrival) { return arrival.second.own_send == task; });
  } else {
    queued_.erase(std::ranges::find(queued_, task));
  }
}

void Conversation::fail_all(const Failure& failure) {
  std::erase_if(arrivals_, [](const auto& its) { return its.second.offer || its.second.own_send; });
  for (auto* sends : {&queued_, &granted_, &flushing_}) sends->clear();
  signals_.clear();
  offered_.clear();
  askers_.clear();
  open_offers_.clear();
  receiving_.clear();
  while (!idle()) finish(tasks_.begin(), &failure);
}

void Conversation::finish(TaskRef task, const Failure* failure) {
  const Task ended = *task;
  tasks_.erase(task);
  finish_(*ended.transfer, *ended.work, failure);
}

}  // namespace tutti
