#include "lib/gpu/kernel_watch.hpp"

namespace tutti::device {

bool KernelWatch::observe() {
  const uint64_t progress = control_.progress();
  bool moved = std::exchange(progress_, progress) != progress;
  for (size_t block = 0; block < waits_.size(); ++block) {
    cuda::BlockStatus& status = control_.status(block);
    const BlockWait wait{word(status.wait)};
    moved |= std::exchange(waits_[block], wait) != wait;
    if (wait.reason() == cuda::BlockStatus::other_call) {
      throw BadMessage(BadMessage::Kind::other_call, wait.peer());
    }
    if (wait.reason() == cuda::BlockStatus::other_count) {
      throw BadMessage(BadMessage::Kind::other_count, wait.peer(), word(status.sent_count),
                       word(status.expected_count));
    }
  }
  return moved;
}

bool KernelWatch::advance() {
  // A yield is read first, so that the waits are those with which the kernel has yielded.
  const bool has_yielded = control_.has_yielded();
  bool moved = observe();
  if (moved && takes_turns_) proxy_.announce();
  moved |= proxy_.advance();
  if (moved) suspected_at_.reset();

  // A block that has yielded with no reason has found, as it gave up, that it could go on.
  const auto has_news = [&](const BlockWait& wait) {
    return wait.peer() >= 0 ? proxy_.news_from(wait.peer()) != seen_news_[wait.peer()]
                            : wait.reason() == cuda::BlockStatus::ready;
  };
  // A launch from before a loss may yield although the ranks that are left announce nothing.
  if (has_yielded && control_.resume(!takes_turns_ || std::ranges::any_of(waits_, has_news))) {
    for (size_t peer = 0; peer < seen_news_.size(); ++peer)
      seen_news_[peer] = proxy_.news_from(int(peer));
  }
  return moved;
}

bool KernelWatch::is_closed(int peer) const {
  const Link* link = links_[proxy_link(peer)];
  return link != nullptr && link->closed();
}

// A block whose peer is gone comes first.
std::optional<size_t> KernelWatch::waiting_block() const {
  std::optional<size_t> found;
  for (size_t block = 0; block < waits_.size(); ++block) {
    const int peer = waits_[block].peer();
    if (peer >= 0 && is_closed(peer)) return block;
    if (peer >= 0 && !found) found = block;
  }
  return found;
}

LinkId KernelWatch::awaited_link() const {
  const std::optional<size_t> block = waiting_block();
  return proxy_link(block ? waits_[*block].peer() : -1);
}

std::optional<LinkId> KernelWatch::find_lost_link() const {
  const LinkId link = awaited_link();
  return link.peer >= 0 && is_closed(link.peer) ? std::optional(link) : std::nullopt;
}

// The look behind the first new beat may have come before the suspicion. That behind the second has
// come after it.
bool KernelWatch::confirms_wait() {
  const std::optional<size_t> block = waiting_block();
  if (!block) return false;
  cuda::BlockStatus& status = control_.status(*block);
  const uint64_t beats = word(status.beats);
  if (std::exchange(suspected_block_, *block) != *block || !suspected_at_) suspected_at_ = beats;
  control_.resume(true);
  return beats - *suspected_at_ >= 2 && word(status.wait) == waits_[*block].bits &&
         control_.progress() == progress_;
}

}  // namespace tutti::device
