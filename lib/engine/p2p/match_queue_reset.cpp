// How a MatchQueue goes on when its link breaks. On the next link each end first tells the other
// how many envelopes have arrived. A send whose envelope is not among them starts again, or, if it
// has succeeded already, is announced as lost. An offer that was open fails at both ends.

#include <set>

#include "lib/engine/p2p/match_queue.hpp"

namespace tutti {

void MatchQueue::drain(Link& link) {
  try {
    while (read(link, true)) continue;
  } catch (const Withdrawn&) {  // NOLINT(bugprone-empty-catch): its receive fails with the link.
  }
}

void MatchQueue::lose_link(const Failure& failure) {
  lose_incoming(failure);
  for (auto* sends : {&granted_, &flushing_}) {
    sends->remove_if([&](PendingRef send) {
      if (send->state != State::moving) return false;
      finish(send, &failure);
      return true;
    });
  }
  credit_ = 0;
  awaits_resume_ = true;
  eager_held_ -= std::exchange(eager_freed_, 0);
  control_packets_.clear();
  send_control(Packet::credit, eager_budget - eager_held_);
  send_control(Packet::resume, arrived_);
  std::set<uint64_t> tags;
  for (const auto& [tag, posted] : posted_) tags.insert(tag);
  for (const uint64_t tag : tags) match(tag);
}

void MatchQueue::fail_all(const Failure& failure) {
  lose_incoming(failure);
  std::erase_if(unexpected_, [](const auto& its) { return its.second.own_send.has_value(); });
  for (auto* sends : {&queued_, &granted_, &flushing_}) sends->clear();
  control_packets_.clear();
  offered_.clear();
  posted_.clear();
  while (!idle()) finish(pending_.begin(), &failure);
}

// An open offer keeps its place, so that no receive gets the message after it instead.
void MatchQueue::lose_incoming(const Failure& failure) {
  why_lost_ = failure;
  routes_.clear();
  streaming_.clear();
  while (!open_offers_.empty()) close_offer(open_offers_.begin()->second->second, Stage::lost);
  for (; !receiving_.empty(); receiving_.erase(receiving_.begin())) {
    const PendingRef receive = receiving_.begin()->second;
    // Until its first chunk, a receive is still at the head of its queue, and so is its offer.
    if (receive->moved == 0) {
      receive->state = State::waiting;
      take_back_route(*receive);
    } else {
      finish(receive, &failure);
    }
  }
}

void MatchQueue::resume(uint64_t arrived) {
  if (!std::exchange(awaits_resume_, false) || arrived > announced_) throw malformed_packet();
  std::map<uint64_t, PendingRef> pending(offered_.begin(), offered_.end());
  for (const PendingRef send : flushing_) pending.emplace(send->number, send);
  offered_.clear();
  flushing_.clear();

  for (; sent_count_ > 0; --sent_count_, --sent_end_) {
    const Sent& sent = sent_[(sent_end_ - 1) % max_sent];
    if (sent.number <= arrived) break;
    if (!pending.contains(sent.number)) lost_.push_front(sent);
  }
  must_flush_ |= !lost_.empty();
  const auto first_queued = queued_.begin();
  for (const auto& [number, send] : pending) {
    if (number <= arrived) {
      finish(send, send->state == State::flushing ? nullptr : &*why_lost_);
      continue;
    }
    send->state = State::queued;
    queued_.insert(first_queued, send);
  }
  announced_ = arrived;
}

}  // namespace tutti
