#include "lib/control/reachability.hpp"

#include <ranges>

#include "lib/control/endpoint.hpp"

namespace tutti {

// No peer leaves this rank out sooner than the roster says, so half that gap is noticed in good
// time.
void Reachability::watch_for_stops() {
  if (remote_ranks().empty()) return;
  const double silence =
      std::min(context_.roster().shortest_silence, context_.settings.silence_in_shrink());
  // The service's own clock leaves out the time of a stop, so this reads the real one.
  context_.service.repeat(endpoint_, silence / 8, [=, this, last = now()](double) mutable {
    if (now() - std::exchange(last, now()) >= silence / 2) ping_remote_ranks();
  });
}

// Empty if the communicator is too large to shrink, since doubts then serve nothing.
std::set<int> Reachability::remote_ranks() const {
  std::set<int> ranks;
  for (int peer = 0; peer < context_.size && context_.size <= max_surviving_ranks; ++peer) {
    if (context_.roster().is_remote(peer)) ranks.insert(peer);
  }
  return ranks;
}

void Reachability::give_up_on(int peer) {
  if (given_up_ < 0 || peer == context_.rank) given_up_ = peer;
}

void Reachability::on_silence(int peer, double since) {
  if (!context_.roster().is_remote(peer)) return;
  std::unique_lock lock(mutex_);
  if (unheard_in_shrink_) unheard_in_shrink_->insert(peer);
  const bool is_new = silent_since_.try_emplace(peer, since).second;
  lock.unlock();
  if (is_new) context_.service.report_silence(endpoint_);
}

void Reachability::on_report(int peer, const Report& theirs) {
  if (theirs.given_up >= 0 && theirs.given_up < context_.size) {
    if (given_up_ < 0) on_silence(theirs.given_up, now() - context_.settings.silence);
    give_up_on(theirs.given_up);
  }
  if (!context_.roster().is_remote(peer) || theirs.shrinks > context_.shrinks) return;
  const std::lock_guard lock(mutex_);
  silent_since_.erase(peer);
  if (unheard_in_shrink_) unheard_in_shrink_->erase(peer);
  heard_at_[peer] = now();
}

void Reachability::on_new_epoch() {
  const std::lock_guard lock(mutex_);
  silent_since_.clear();
  unanswered_.clear();
  to_ping_.clear();
  ++round_;
}

void Reachability::on_silence_elsewhere() {
  if (const std::lock_guard lock(mutex_); unheard_in_shrink_) return;
  ping_remote_ranks();
}

void Reachability::set_shrinking(bool shrinking) {
  const std::lock_guard lock(mutex_);
  unheard_in_shrink_ = shrinking ? std::optional(unheard_since_silence()) : std::nullopt;
}

std::set<int> Reachability::doubted_ranks() const {
  const std::lock_guard lock(mutex_);
  std::set<int> ranks = unheard_in_shrink_ ? *unheard_in_shrink_ : unheard_since_silence();
  ranks.insert(unanswered_.begin(), unanswered_.end());
  return ranks;
}

std::set<int> Reachability::unheard_since_silence() const {
  if (silent_since_.empty()) return {};
  const double cut_at = std::ranges::max(std::views::values(silent_since_));
  std::set<int> ranks = remote_ranks();
  std::erase_if(ranks,
                [&](int peer) { return heard_at_.contains(peer) && heard_at_.at(peer) > cut_at; });
  return ranks;
}

// A peer's own requests prove nothing, since the kernel may have kept them while this process was
// stopped.
void Reachability::ping_remote_ranks() {
  std::unique_lock lock(mutex_);
  unanswered_ = remote_ranks();
  to_ping_.assign(unanswered_.begin(), unanswered_.end());
  const uint64_t round = ++round_;
  lock.unlock();
  ping_next(round);
}

// One ping at a time, since a scheduler may have stopped and resumed all the ranks of a large job.
// A silent peer is pinged again, so that a partition which has healed leaves no doubt behind.
void Reachability::ping_next(uint64_t round) {
  std::unique_lock lock(mutex_);
  if (round != round_ || to_ping_.empty()) return;
  const int peer = to_ping_.front();
  to_ping_.pop_front();
  lock.unlock();
  endpoint_.call(peer, {}, context_.settings.silence / 2, [=, this](const RpcResult& result) {
    if (const std::lock_guard ended(mutex_); round == round_) {
      if (result.is_silent()) to_ping_.push_back(peer);
      if (result.is_answered() && result.reply.report.shrinks <= context_.shrinks)
        unanswered_.erase(peer);
    }
    ping_next(round);
  });
}

}  // namespace tutti
