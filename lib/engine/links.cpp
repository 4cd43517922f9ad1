#include "lib/engine/links.hpp"

#include <algorithm>

#include "lib/os/thread.hpp"
#include "lib/os/invariant.hpp"

namespace tutti {

Links::Links(Switchboard& switchboard, Traffic traffic, int size)
    : switchboard_(switchboard), traffic_(traffic), by_peer_(size) {}

int Links::peer_of(const Link& link) const {
  const auto owns = [&](const Connection& connection) { return connection.link.get() == &link; };
  return std::ranges::find_if(connections_, owns)->peer;
}

void Links::enter(uint32_t epoch) {
  invariant(epoch >= epoch_, "a lane enters epochs in their order");
  invariant(traffic_ == Traffic::point_to_point || connections_.empty(),
            "no link for collectives outlives its epoch");
  epoch_ = epoch;
}

bool Links::take_arrivals() {
  std::list<Connection> arrivals = switchboard_.take_arrivals(traffic_, epoch_);
  if (arrivals.empty()) return false;
  while (!arrivals.empty()) {
    const Connection& connection = arrivals.front();
    if (on_arrival) on_arrival(connection);
    if (!connection.link) {
      arrivals.pop_front();
      continue;
    }
    invariant(by_peer_[connection.peer] == nullptr, "a lane has one link to each peer");
    by_peer_[connection.peer] = connection.link.get();
    connections_.splice(connections_.end(), arrivals, arrivals.begin());
  }
  // The first sleep may come in any later call, which must not allocate.
  size_t sockets = 0;
  for (const Connection& connection : connections_) sockets += connection.sockets.size();
  entries_.reserve(1 + 2 * sockets);
  armed_.reserve(connections_.size());
  return true;
}

void Links::arm(const std::function<bool(int peer)>& is_awaited) {
  entries_.assign(1, switchboard_.doorbell(traffic_).entry());
  armed_.clear();
  for (const Connection& connection : connections_) {
    if (connection.link->closed()) continue;
    connection.link->arm(is_awaited(connection.peer), entries_);
    armed_.push_back({connection.peer, entries_.size()});
  }
  // Shared memory counts on a system call between arming and the last look.
  sleep(0);
}

void Links::sleep(double seconds) { poll_for(entries_, seconds); }

void Links::disarm() {
  if (entries_.front().revents != 0) switchboard_.doorbell(traffic_).clear();
  size_t begin = 1;
  for (const auto [peer, end] : armed_) {
    const std::span its = std::span(entries_).subspan(begin, end - begin);
    const bool fired = std::ranges::any_of(its, [](const pollfd& one) { return one.revents != 0; });
    if (by_peer_[peer] != nullptr) by_peer_[peer]->disarm(fired);
    begin = end;
  }
}

std::optional<int> Links::find_undelivered(const std::set<int>& but) {
  std::optional<int> found;
  // Every link is asked, since that also flushes it.
  for (const Connection& connection : connections_) {
    if (but.contains(connection.peer) || connection.link->closed()) continue;
    if (!connection.link->delivered() && !found) found = connection.peer;
  }
  return found;
}

void Links::stop_reading() {
  for (const Connection& connection : connections_) connection.link->stop_reading();
}

void Links::replace(int peer) {
  const auto found = std::ranges::find(connections_, peer, &Connection::peer);
  if (found == connections_.end()) return;
  switchboard_.replace(peer, found->serial);
  close(peer);
}

void Links::close(int peer) {
  const auto found = std::ranges::find(connections_, peer, &Connection::peer);
  if (found == connections_.end()) return;
  found->link->stop_reading();
  connections_.erase(found);
  by_peer_[peer] = nullptr;
}

void Links::close() {
  stop_reading();
  for (const Connection& connection : connections_) by_peer_[connection.peer] = nullptr;
  connections_.clear();
}

}  // namespace tutti
