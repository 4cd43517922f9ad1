#include "lib/engine/messages.hpp"

#include "lib/base/log.hpp"

namespace tutti {
namespace {

// An examination visits every transfer, and there may be thousands.
constexpr double examination_interval = nap_seconds / 4;

}  // namespace

MessageLane::MessageLane(Member& member, const Cluster& cluster)
    : Lane(member, Traffic::point_to_point, cluster.crowding > 1),
      finish_([this](const Transfer& transfer, Work& work, const Failure* failure) {
        if (trace_) trace_->end_transfer(&transfer, describe(transfer));
        finish_part(work, failure);
      }) {
  if (member.membership() == nullptr) return;
  view_ = member.membership()->view();
  links_.enter(view_->epoch);
}

// Ends the conversations with the ranks that have come or gone. Returns whether there were news.
bool MessageLane::follow_view() {
  if (!view_ || view_->epoch == member_.membership()->epoch()) return false;
  const Membership::SharedView before = std::exchange(view_, member_.membership()->view());
  for (int rank = 0; rank < member_.roster().size(); ++rank) {
    if (const Seat* seat = view_->find(rank); seat != nullptr && before->has(*seat)) continue;
    links_.close(rank);
    if (auto peer = peers_.extract(rank)) {
      std::erase(active_, &peer.mapped());
      peer.mapped().conversation.fail_all(absence_of(rank));
    }
  }
  links_.enter(view_->epoch);
  return true;
}

Failure MessageLane::absence_of(int peer) const {
  return {TUTTI_PEER_LOST, fmt::format("{} is lost, and the other ranks have gone on without it",
                                       member_.roster().describe(peer))};
}

bool MessageLane::advance() {
  bool moved = follow_view();
  moved |= links_.collect();
  for (Work* work; (work = take_posted()) != nullptr; moved = true) {
    follow_view();  // Its poster may have seen a replacement come.
    for (const Transfer& transfer : work->transfers()) add(transfer, *work);
  }
  for (Peer* peer : active_) moved |= advance(*peer);
  std::erase_if(active_, [](Peer* peer) { return !(peer->active = !peer->conversation.idle()); });
  return moved;
}

void MessageLane::add(const Transfer& transfer, Work& work) {
  const int rank = member_.roster().rank;
  const auto [entry, is_new] = peers_.try_emplace(transfer.peer, rank, transfer.peer, finish_);
  Peer& peer = entry->second;
  if (is_new && view_ && view_->find(peer.number) == nullptr) {
    peer.loss = absence_of(peer.number);
  } else if (is_new && peer.number != rank && links_[peer.number] == nullptr) {
    links_.request(peer.number);
  }
  if (!std::exchange(peer.active, true)) {
    active_.push_back(&peer);
    peer.quiet_since.reset();
  }
  if (trace_) trace_->begin_transfer(&transfer, describe(transfer));
  peer.conversation.add(transfer, work);
}

bool MessageLane::advance(Peer& peer) {
  if (peer.loss) {
    peer.conversation.fail_all(*peer.loss);
    return true;
  }
  Link* link = links_[peer.number];
  if (link == nullptr) return false;
  try {
    if (peer.conversation.advance(*link)) {
      peer.quiet_since.reset();
      return true;
    }
    if (!link->closed() || peer.conversation.idle()) return false;
  } catch (const Conversation::Withdrawn&) {
    link->stop_reading();
  }
  lose(peer, link->why_closed());
  return true;
}

// If the peer left because the communicator failed, that is the better thing to report.
void MessageLane::lose(Peer& peer, std::string how) {
  const Failure loss =
      watch_.lost(peer.number, describe(peer.conversation.oldest()), std::move(how));
  if (member_.failed()) return;
  links_.close(peer.number);
  peer.conversation.fail_all(peer.loss.emplace(loss));
}

bool MessageLane::awaits_message(int peer) const {
  const auto found = peers_.find(peer);
  return found != peers_.end() && found->second.active;
}

void MessageLane::examine() {
  const double time = stopwatch_.read();
  if (time - examined_at_ < examination_interval) return;
  examined_at_ = time;
  for (Peer* peer : active_) {
    if (!peer->conversation.idle() && !member_.failed()) examine(*peer, time);
  }
}

void MessageLane::examine(Peer& peer, double time) {
  const Roster& roster = member_.roster();
  const bool is_self = peer.number == roster.rank;
  Link* link = links_[peer.number];
  if (!is_self) {
    if (!peer.quiet_since) peer.quiet_since = now();
    if (auto how = watch_.check(peer.number, *peer.quiet_since, link != nullptr)) {
      return lose(peer, std::move(*how));
    }
    if (link == nullptr && now() - *peer.quiet_since >= nap_seconds) links_.request(peer.number);
  }

  const auto timeout = [&](const Transfer& transfer) {
    const bool sends = transfer.kind == Transfer::Kind::send;
    return Failure(TUTTI_TIMEOUT,
                   fmt::format("rank {} timed out after {} s in {}: {} has not {} it", roster.rank,
                               transfer.timeout, describe(transfer), roster.describe(peer.number),
                               sends ? "received" : "sent"));
  };
  if (const Transfer* moving = peer.conversation.expire(time, timeout)) {
    return member_.fail(timeout(*moving));
  }
  // A cancellation should leave now, since nobody may drive this lane again.
  if (link != nullptr) peer.conversation.write(*link);
}

void MessageLane::discard(const Failure& cause) {
  for (Peer* peer : std::exchange(active_, {})) {
    peer->active = false;
    peer->conversation.fail_all(cause);
  }
  const Failure later = failed_earlier(cause);
  while (Work* work = take_posted()) {
    for (size_t parts = work->transfers().size(); parts > 0; --parts) finish_part(*work, &later);
  }
}

}  // namespace tutti
