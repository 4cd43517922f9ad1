#include "lib/control/reachability.hpp"

#include <ranges>

#include "lib/control/endpoint.hpp"

namespace tutti {

// Peers give a rank up only after `silence`, so a gap of half of that is noticed with time to
// spare.
class Reachability::StopDetector final : public Task {
 public:
  StopDetector(Reachability& owner, double silence) : owner_(owner), silence_(silence) {}

  [[nodiscard]] pollfd entry() const override { return {-1, 0, 0}; }
  [[nodiscard]] double longest_sleep() const override {
    return std::max(tick_seconds, silence_ / 8);
  }

  // The service's own clock leaves out the time of a stop.
  bool advance(double /*time*/) override {
    const double before = std::exchange(last_run_, now());
    if (last_run_ - before >= silence_ / 2) owner_.probe_remote_ranks();
    return false;
  }

 private:
  Reachability& owner_;
  const double silence_;
  double last_run_ = now();
};

void Reachability::watch_for_stops() {
  if (!can_shrink() || remote_ranks().empty()) return;
  service_.post(member_, std::make_unique<StopDetector>(*this, member_.settings().silence));
}

bool Reachability::can_shrink() const { return member_.roster().size() <= max_surviving_ranks; }

bool Reachability::is_remote(int peer) const {
  const Roster& roster = member_.roster();
  return roster.card(peer).host != roster.card(roster.rank).host;
}

std::set<int> Reachability::remote_ranks() const {
  std::set<int> ranks;
  for (int peer = 0; peer < member_.roster().size(); ++peer) {
    if (is_remote(peer)) ranks.insert(peer);
  }
  return ranks;
}

void Reachability::on_silence(int peer, double since) {
  if (!is_remote(peer)) return;
  std::unique_lock lock(mutex_);
  if (unheard_in_shrink_) unheard_in_shrink_->insert(peer);
  const bool is_new = silent_since_.try_emplace(peer, since).second;
  lock.unlock();
  if (is_new) service_.report_silence(member_);
}

void Reachability::on_report(int peer) {
  if (!is_remote(peer)) return;
  const std::lock_guard lock(mutex_);
  silent_since_.erase(peer);
  if (unheard_in_shrink_) unheard_in_shrink_->erase(peer);
  heard_at_[peer] = now();
}

void Reachability::on_new_epoch() {
  const std::lock_guard lock(mutex_);
  silent_since_.clear();
  unanswered_.clear();
  to_probe_.clear();
  ++round_;
}

void Reachability::on_silence_elsewhere() {
  if (const std::lock_guard lock(mutex_); unheard_in_shrink_) return;
  probe_remote_ranks();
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
  if (silent_since_.empty() || !can_shrink()) return {};
  const double cut_at = std::ranges::max(std::views::values(silent_since_));
  std::set<int> ranks = remote_ranks();
  std::erase_if(ranks,
                [&](int peer) { return heard_at_.contains(peer) && heard_at_.at(peer) > cut_at; });
  return ranks;
}

// Each is doubted until it answers. A peer's own requests prove nothing, since the kernel may have
// kept them while this process was stopped.
void Reachability::probe_remote_ranks() {
  if (!can_shrink()) return;
  std::unique_lock lock(mutex_);
  unanswered_ = remote_ranks();
  to_probe_.assign(unanswered_.begin(), unanswered_.end());
  const uint64_t round = ++round_;
  lock.unlock();
  probe_next(round);
}

// One probe at a time, since a scheduler may have stopped and resumed all the ranks of a large job.
// A silent peer is probed again, so that a cut which is mended leaves no doubt behind.
void Reachability::probe_next(uint64_t round) {
  std::unique_lock lock(mutex_);
  if (round != round_ || to_probe_.empty()) return;
  const int peer = to_probe_.front();
  to_probe_.pop_front();
  lock.unlock();
  member_.ask(peer, {}, member_.settings().silence / 2,
              [this, peer, round](const RpcResult& outcome) {
                if (const std::lock_guard ended(mutex_); round == round_) {
                  if (outcome.kind == RpcResult::Kind::silent) to_probe_.push_back(peer);
                  if (outcome.kind == RpcResult::Kind::answered &&
                      outcome.reply.report.shrinks <= member_.shrinks()) {
                    unanswered_.erase(peer);
                  }
                }
                probe_next(round);
              });
}

}  // namespace tutti
