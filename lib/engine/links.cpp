#include "lib/engine/links.hpp"

#include "lib/os/invariant.hpp"

namespace tutti {

int Links::peer_of(const Link& link) const {
  const auto owns = [&](const ReadyLink& ready) { return ready.link.get() == &link; };
  return std::ranges::find_if(links_, owns)->id.peer;
}

void Links::enter(uint32_t epoch) {
  invariant(epoch >= epoch_, "a lane enters epochs in their order");
  invariant(traffic_ == Traffic::point_to_point || links_.empty(),
            "no link for collectives outlives its epoch");
  epoch_ = epoch;
}

bool Links::take_ready() {
  std::list<ReadyLink> taken = connector_.take_ready(traffic_, epoch_);
  if (taken.empty()) return false;
  while (!taken.empty()) {
    const ReadyLink& ready = taken.front();
    if (on_ready) on_ready(ready);
    if (!ready.link) {
      taken.pop_front();
      continue;
    }
    invariant((*this)[ready.id] == nullptr, "a lane has one link for each peer and channel");
    by_id_.resize(std::max(by_id_.size(), (ready.id.channel + 1) * size_));
    by_id_[index_of(ready.id)] = ready.link.get();
    links_.splice(links_.end(), taken, taken.begin());
  }
  // The first sleep may come in any later call, which must not allocate.
  size_t sockets = 0;
  for (const ReadyLink& ready : links_) sockets += ready.sockets.size();
  entries_.reserve(1 + 2 * sockets);
  armed_.reserve(links_.size());
  return true;
}

void Links::arm(const std::function<bool(LinkId)>& is_awaited) {
  entries_.assign(1, doorbell_.entry());
  armed_.clear();
  for (const ReadyLink& ready : links_) {
    if (ready.link->closed()) continue;
    ready.link->arm(is_awaited(ready.id), entries_);
    armed_.push_back({ready.id, entries_.size()});
  }
  // Shared memory counts on a system call between arming and the last look.
  sleep(0);
}

void Links::sleep(double seconds) { poll_for(entries_, seconds); }

void Links::disarm() {
  if (entries_.front().revents != 0) doorbell_.clear();
  size_t begin = 1;
  for (const auto [id, end] : armed_) {
    const std::span its = std::span(entries_).subspan(begin, end - begin);
    const bool fired = std::ranges::any_of(its, [](const pollfd& one) { return one.revents != 0; });
    if (Link* link = (*this)[id]) link->disarm(fired);
    begin = end;
  }
}

std::optional<int> Links::find_undelivered(const std::set<int>& but) {
  std::optional<int> found;
  // Every link is asked, since that also flushes it.
  for (const ReadyLink& ready : links_) {
    if (but.contains(ready.id.peer) || ready.link->closed()) continue;
    if (!ready.link->delivered() && !found) found = ready.id.peer;
  }
  return found;
}

void Links::stop_reading() {
  for (const ReadyLink& ready : links_) ready.link->stop_reading();
}

void Links::reconnect(int peer) {
  const auto found = std::ranges::find(links_, LinkId(peer), &ReadyLink::id);
  if (found == links_.end()) return;
  connector_.reconnect(peer, found->serial);
  close(peer);
}

void Links::close(int peer) {
  const auto found = std::ranges::find(links_, LinkId(peer), &ReadyLink::id);
  if (found == links_.end()) return;
  found->link->stop_reading();
  links_.erase(found);
  by_id_[peer] = nullptr;
}

void Links::close() {
  stop_reading();
  for (const ReadyLink& ready : links_) by_id_[index_of(ready.id)] = nullptr;
  links_.clear();
}

}  // namespace tutti
