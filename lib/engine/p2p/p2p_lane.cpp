#include "lib/engine/p2p/p2p_lane.hpp"

namespace tutti {
namespace {

// A check for stalls visits every transfer, and there may be thousands.
constexpr double check_interval = max_sleep_seconds / 4;

}  // namespace

P2pLane::P2pLane(ControlPlane& control)
    : Lane(control, Traffic::point_to_point), finish_(std::bind_front(&P2pLane::finish, this)) {
  links_.on_ready = std::bind_front(&P2pLane::take_link, this);
  if (control.membership != nullptr) {
    view_ = control.membership->view();
    links_.enter(view_->epoch);
  }
  // The peer waits to hear what has arrived here, even if this rank has no transfer.
  control.endpoint.connector.on_reconnected([this] { request_progress(); });
}

P2pLane::~P2pLane() { control_.endpoint.connector.on_reconnected(nullptr); }

void P2pLane::finish(const Transfer& transfer, Work& work, const Failure* failure) {
  if (trace_) trace_->end_transfer(&transfer, describe(transfer));
  if (std::ranges::count(reported_, &transfer) > 0) {
    reported_.clear();
    control_.waits.set_others({});
  }
  // A program may check no status. But probes that time out are a way of polling.
  if (failure != nullptr && !control_.failure.is_set() && transfer.kind != Transfer::Kind::probe &&
      !std::exchange(has_logged_failure_, true)) {
    log(control_.settings.verbosity, TUTTI_LOG_ERROR, failure->what());
  }
  finish_part(work, failure);
}

// Fails the transfers with the ranks that have come or gone. Returns whether the view has changed.
bool P2pLane::follow_view() {
  if (!view_ || view_->epoch == control_.membership->epoch()) return false;
  const Membership::SharedView before = std::exchange(view_, control_.membership->view());
  for (int rank = 0; rank < control_.size; ++rank) {
    if (const MemberId* id = view_->find(rank); id != nullptr && before->has(*id)) continue;
    links_.close(rank);
    if (auto peer = peers_.extract(rank)) {
      std::erase(active_, &peer.mapped());
      peer.mapped().queue.fail_all(absence_of(peer.mapped()));
    }
  }
  links_.enter(view_->epoch);
  return true;
}

Failure P2pLane::absence_of(const Peer& peer) {
  return {TUTTI_PEER_LOST,
          fmt::format("{} is lost, and the other ranks have gone on without it", peer.name),
          peer.number};
}

bool P2pLane::advance(Backoff* /*backoff*/) {
  clear_progress_request();
  bool moved = follow_view();
  moved |= links_.collect();
  for (Work* work; (work = take_posted()) != nullptr; moved = true) {
    follow_view();  // The work's poster may have seen a replacement come.
    for (const Transfer& transfer : work->transfers()) add(transfer, *work);
  }
  for (Peer* peer : active_) moved |= advance(*peer);
  std::erase_if(active_, [&](Peer* peer) { return !(peer->active = is_active(*peer)); });
  if (std::ranges::any_of(active_, [](Peer* peer) { return peer->queue.needs_progress(); })) {
    request_progress();
  }
  return moved;
}

bool P2pLane::is_active(const Peer& peer) const {
  if (!peer.queue.idle()) return true;
  const Link* link = links_[peer.number];
  return peer.queue.needs_progress() && link != nullptr && !link->closed();
}

P2pLane::Peer& P2pLane::activate(int number) {
  const auto [entry, is_new] = peers_.try_emplace(number, control_.roster(), number, finish_);
  Peer& peer = entry->second;
  if (is_new && view_ && view_->find(number) == nullptr) peer.loss = absence_of(peer);
  if (!std::exchange(peer.active, true)) {
    active_.push_back(&peer);
    peer.quiet_since.reset();
  }
  return peer;
}

void P2pLane::add(const Transfer& transfer, Work& work) {
  const bool needs_link = links_[transfer.peer] == nullptr && !peers_.contains(transfer.peer);
  Peer& peer = activate(transfer.peer);
  if (needs_link && !peer.loss && peer.number != control_.rank) links_.request(peer.number);
  if (trace_) trace_->begin_transfer(&transfer, describe(transfer));
  peer.queue.add(transfer, work);
}

// The peer may have found the link broken, or given this rank up, before this rank has noticed.
void P2pLane::take_link(const ReadyLink& ready) {
  const int number = ready.id.peer;
  if (const auto known = peers_.find(number); known != peers_.end()) known->second.loss.reset();
  if (ready.serial.generation == 0) return;
  Peer& peer = activate(number);
  if (Link* old = links_[number]) peer.queue.drain(*old);
  reconnect(peer);
  if (ready.link) return;
  peer.loss.emplace(
      TUTTI_PEER_LOST,
      fmt::format("{} is lost: the connection to it broke{}, and cannot be made again: {}",
                  peer.name, peer.why_closed, ready.problem),
      number);
}

void P2pLane::reconnect(Peer& peer) {
  if (const Link* link = links_[peer.number]) {
    peer.why_closed = link->why_closed().empty() ? "" : " (" + link->why_closed() + ")";
  }
  links_.reconnect(peer.number);
  peer.queue.lose_link(
      {TUTTI_PEER_LOST,
       fmt::format("the connection between rank {} and {} broke{}, and a message on its way was "
                   "lost; later ones use a new connection",
                   control_.rank, peer.name, peer.why_closed),
       peer.number});
}

bool P2pLane::advance(Peer& peer) {
  if (peer.loss) {
    peer.queue.fail_all(*peer.loss);
    return true;
  }
  Link* link = links_[peer.number];
  if (link == nullptr) return false;
  try {
    if (peer.queue.advance(*link)) {
      peer.quiet_since.reset();
      return true;
    }
    if (!link->closed() || peer.queue.idle()) return false;
  } catch (const MatchQueue::Withdrawn&) {
    link->stop_reading();
  }
  if (!peer.queue.idle() && watchdog_.is_gone(peer.number)) {
    lose(peer, link->why_closed());
  } else if (!control_.failure.is_set()) {
    reconnect(peer);
  }
  return true;
}

// If the peer left because the communicator failed, that is the better thing to report.
void P2pLane::lose(Peer& peer, std::string how) {
  const Failure loss = watchdog_.lost(peer.number, describe(peer.queue.oldest()), std::move(how));
  if (control_.failure.is_set()) return;
  // A peer that was only silent takes the new link when it comes back.
  links_.reconnect(peer.number);
  // The watchdog has pinged, and would name, whichever process has the rank now.
  const bool was_replaced = control_.roster().describe(peer.number) != peer.name;
  peer.queue.fail_all(peer.loss.emplace(was_replaced ? absence_of(peer) : loss));
}

bool P2pLane::awaits_message(LinkId link) const {
  const auto found = peers_.find(link.peer);
  return found != peers_.end() && found->second.active;
}

void P2pLane::check_stall() {
  const double time = stopwatch_.read();
  if (time - checked_at_ < check_interval) return;
  checked_at_ = time;
  for (Peer* peer : active_) {
    if (!peer->queue.idle() && !control_.failure.is_set()) check_stall(*peer, time);
  }
  if (!control_.failure.is_set()) report_stalls(time);
  if (!control_.failure.is_set() && is_draining_) end_deadlock_in_destroy(time);
}

// A receive cannot be cancelled, so a program may end with some that nothing will match. Ranks in
// destroy post no more sends, and need not wait for each other until the timeout.
void P2pLane::end_deadlock_in_destroy(double time) {
  if (reported_.empty() || time - searched_at_ < 2 * max_sleep_seconds) return;
  searched_at_ = time;
  std::map<int, int64_t> envelopes;
  for (const auto& [number, peer] : peers_) envelopes[number] = peer.queue.envelopes_sent();
  control_.waits.set_envelopes(std::move(envelopes));
  const std::string deadlock = watchdog_.find_deadlock(true);
  if (deadlock.empty() || control_.failure.is_set()) return;
  Peer& peer = peers_.at(reported_.front()->peer);
  const Failure failure(TUTTI_PEER_LOST,
                        fmt::format("{} is in destroy too, and will not match {}{}", peer.name,
                                    describe(*reported_.front()), deadlock),
                        peer.number);
  links_.close(peer.number);
  peer.queue.fail_all(peer.loss.emplace(failure));
}

// Puts the longest waits in the WaitList, and logs those that have become long.
void P2pLane::report_stalls(double time) {
  using Stall = MatchQueue::Stall;
  std::vector<Stall> stalls;
  for (const Peer* peer : active_) {
    const std::optional<Stall> stall = peer->queue.find_stall();
    if (stall && time - stall->since >= max_sleep_seconds) stalls.push_back(*stall);
  }
  if (stalls.empty() && reported_.empty()) return;
  std::ranges::sort(stalls, {}, [](const Stall& one) { return std::pair(!one.blocks, one.since); });
  stalls.resize(std::min(stalls.size(), max_reported_transfers));
  std::vector<Wait> waits;
  reported_.clear();
  for (const auto& [transfer, since, blocks] : stalls) {
    const bool sends = transfer->kind == Transfer::Kind::send;
    const Report* report = watchdog_.last_report(transfer->peer, 0);
    const bool is_unmatched = is_draining_ && !sends && report != nullptr &&
                              peers_.at(transfer->peer).queue.has_all(report->envelopes);
    waits.push_back({sends ? Wait::Kind::send : Wait::Kind::receive, transfer->peer, transfer->tag,
                     blocks || is_draining_, is_unmatched, time - since,
                     fmt::format("{:.500}", describe(*transfer))});
    reported_.push_back(transfer);
  }
  control_.waits.set_others(std::move(waits));

  for (const auto& [transfer, since, blocks] : stalls) {
    Peer& peer = peers_.at(transfer->peer);
    if (time - std::max(since, peer.warned_at) < long_wait_seconds) continue;
    if (std::exchange(peer.warned_of, since) == since) continue;
    peer.warned_at = time;
    log(control_.settings.verbosity, TUTTI_LOG_WARN,
        describe_wait(*transfer, "has waited", long_wait_seconds) +
            (blocks || is_draining_ ? watchdog_.find_deadlock() : ""));
  }
}

std::string P2pLane::describe_wait(const Transfer& transfer, std::string_view verb,
                                   double seconds) const {
  const Roster& roster = control_.roster();
  std::string text = fmt::format("rank {} {} {} s in {}: {} has not {} it", roster.rank, verb,
                                 seconds, describe(transfer), roster.describe(transfer.peer),
                                 transfer.kind == Transfer::Kind::send ? "received" : "sent");
  const Report* report = watchdog_.last_report(transfer.peer, now() - 10 * max_sleep_seconds);
  const std::optional<Wait> wait = report == nullptr ? std::nullopt : blocking_wait(report->waits);
  if (wait) text += fmt::format(", and waits for rank {} in {}", wait->peer, printable(wait->call));
  return text;
}

void P2pLane::check_stall(Peer& peer, double time) {
  const bool is_self = peer.number == control_.rank;
  Link* link = links_[peer.number];
  if (!is_self) {
    if (!peer.quiet_since) peer.quiet_since = now();
    if (auto loss = watchdog_.check(peer.number, *peer.quiet_since, link != nullptr)) {
      // A peer that is silent may come back, so later transfers wait for it afresh.
      lose(peer, std::move(loss->how));
      peer.loss.reset();
      return peer.quiet_since.reset();
    }
    if (link == nullptr && now() - *peer.quiet_since >= max_sleep_seconds)
      links_.request(peer.number);
  }

  std::optional<std::string> deadlock;
  const auto timeout = [&](const Transfer& transfer) {
    // The search asks other ranks, so it is made only if the peer is known to be waiting too.
    const Report* report = watchdog_.last_report(peer.number, now() - 10 * max_sleep_seconds);
    if (!deadlock && report != nullptr && blocking_wait(report->waits)) {
      deadlock = watchdog_.find_deadlock();
    }
    return Failure(
        TUTTI_TIMEOUT,
        describe_wait(transfer, "timed out after", transfer.timeout) + deadlock.value_or(""),
        peer.number);
  };
  if (const Transfer* moving = peer.queue.expire(time, timeout, is_draining_)) {
    return control_.failure.set(timeout(*moving));
  }
  if (link != nullptr) peer.queue.write(*link);
  if (peer.queue.needs_progress() && is_active(peer)) request_progress();
}

bool P2pLane::discard(const Failure& cause) {
  for (Peer* peer : std::exchange(active_, {})) {
    peer->active = false;
    peer->queue.fail_all(cause);
  }
  const Failure later = failed_earlier(cause);
  while (Work* work = take_posted()) {
    for (size_t parts = work->transfers().size(); parts > 0; --parts) finish_part(*work, &later);
  }
  return true;
}

}  // namespace tutti
