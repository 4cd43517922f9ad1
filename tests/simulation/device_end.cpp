#include "tests/simulation/device_end.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "lib/reduce/types.hpp"

namespace tutti::simulation {

SimulatedEnd::SimulatedEnd(World& world, std::deque<Queue>& queues, int rank,
                           const Transfer& transfer)
    : world_(world),
      queues_(queues),
      rank_(rank),
      sends_(transfer.kind == Transfer::Kind::send),
      block_(transfer.block.data, transfer.block.count * types[transfer.dtype].size) {
  if (!sends_) return;
  on_device_.assign(block_.begin(), block_.end());
  std::ranges::fill(block_, std::byte{0xdb});
}

Time SimulatedEnd::wake_later(int rank) const {
  const Time time = world_.now + world_.spread(12);
  world_.wake(rank, time);
  return time;
}

std::optional<Bytes> SimulatedEnd::answer_offer() {
  require(!sends_ && path_ == Path::undecided, "an end was asked for a route out of turn");
  if (ready_at_ == never) ready_at_ = wake_later(rank_);
  if (world_.now < ready_at_) {
    world_.coverage.meet("device: answers late");
    return std::nullopt;
  }
  if (world_.dice.one_in(4)) return Bytes();
  path_ = Path::routed;
  queue_ = queues_.size();
  queues_.push_back({rank_});
  const std::span route = std::as_bytes(std::span(&queue_, 1));
  return Bytes(route.begin(), route.end());
}

void SimulatedEnd::on_answer(bool streams) {
  require(path_ == Path::routed, "an end got an answer to no route");
  require(!streams || queues_[queue_].filled_at != never, "a sender is wrongly said to stream");
  if (!streams) world_.coverage.meet("device: a route is not used");
  path_ = streams ? Path::streams : Path::undecided;
}

bool SimulatedEnd::has_streamed() const {
  require(!sends_ && path_ == Path::streams, "an end was polled that does not stream");
  return world_.now >= queues_[queue_].filled_at;
}

bool SimulatedEnd::take_route(std::span<const std::byte> route) {
  require(sends_ && path_ == Path::undecided, "an end was given a route out of turn");
  if (route.empty() || world_.dice.one_in(4)) {
    path_ = Path::through_host;
    ready_at_ = wake_later(rank_);
    return false;
  }
  require(route.size() == sizeof queue_, "a route changed on its way");
  std::memcpy(&queue_, route.data(), sizeof queue_);
  Queue& queue = queues_.at(queue_);
  require(queue.filled_at == never, "two sends took one route");
  queue.data = on_device_;
  queue.filled_at = wake_later(queue.receiver);
  path_ = Path::streams;
  return true;
}

bool SimulatedEnd::is_set_aside() const {
  require(sends_ && path_ == Path::through_host, "an end was polled that is not being set aside");
  if (world_.now < ready_at_) return false;
  // A link may be reading the block after the first time.
  if (!std::ranges::equal(block_, on_device_)) std::ranges::copy(on_device_, block_.begin());
  return true;
}

void SimulatedEnd::finish(bool has_succeeded) {
  const Path path = std::exchange(path_, Path::ended);
  require(path != Path::routed, "a receive ended, and its route was never taken back");
  if (sends_) {
    if (has_succeeded && path == Path::through_host) world_.coverage.meet("device: set aside");
    std::ranges::copy(on_device_, block_.begin());
  }
  if (path != Path::streams) return;
  if (!has_succeeded) return world_.coverage.meet("device: a stream is broken off");
  world_.coverage.meet("device: streams");
  const Queue& queue = queues_[queue_];
  require(world_.now >= queue.filled_at, "a transfer succeeded before its data had streamed");
  require(queue.data.size() == block_.size(), "a route was taken for another message");
  if (!sends_) std::ranges::copy(queue.data, block_.begin());
}

}  // namespace tutti::simulation
