#include "lib/control/reachability.hpp"

#include <ranges>

#include "lib/control/member.hpp"

namespace tutti {

// Peers give a rank up only after `silence`, so a gap of half of that is noticed with time to
// spare.
class Reachability::StopDetector final : public Errand {
 public:
  StopDetector(Reachability& owner, double silence) : owner_(owner), silence_(silence) {}

  [[nodiscard]] pollfd entry() const override { return {-1, 0, 0}; }
  [[nodiscard]] double longest_sleep() const override {
    return std::max(tick_seconds, silence_ / 8);
  }

  // The service's own clock leaves out the time of a stop.
  bool advance(double /*time*/) override {
    const double before = std::exchange(last_run_, now());
    if (last_run_ - before >= silence_ / 2) owner_.on_stop();
    return false;
  }

 private:
  Reachability& owner_;
  const double silence_;
  double last_run_ = now();
};

void Reachability::watch_for_stops() {
  if (member_.roster().size() > max_surviving_ranks || remote_ranks().empty()) return;
  service_.post(member_, std::make_unique<StopDetector>(*this, member_.settings().silence));
}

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
  const std::lock_guard lock(mutex_);
  silent_since_.try_emplace(peer, since);
}

void Reachability::on_report(int peer) {
  if (!is_remote(peer)) return;
  const std::lock_guard lock(mutex_);
  silent_since_.erase(peer);
  heard_at_[peer] = now();
}

void Reachability::on_new_epoch() {
  const std::lock_guard lock(mutex_);
  silent_since_.clear();
  unheard_since_stop_.clear();
}

std::set<int> Reachability::unheard_since_silence() const {
  const std::lock_guard lock(mutex_);
  if (silent_since_.empty()) return {};
  const double cut_at = std::ranges::max(std::views::values(silent_since_));
  std::set<int> ranks = remote_ranks();
  std::erase_if(ranks,
                [&](int peer) { return heard_at_.contains(peer) && heard_at_.at(peer) > cut_at; });
  return ranks;
}

bool Reachability::is_unheard_since_stop(int peer) const {
  const std::lock_guard lock(mutex_);
  return unheard_since_stop_.contains(peer);
}

void Reachability::on_stop() {
  std::unique_lock lock(mutex_);
  unheard_since_stop_ = remote_ranks();
  const uint64_t stop = ++stops_;
  lock.unlock();
  probe_next(-1, stop);
}

// One probe at a time, since a scheduler may have stopped and resumed all the ranks of a large job.
void Reachability::probe_next(int after_rank, uint64_t stop) {
  std::unique_lock lock(mutex_);
  const auto next = unheard_since_stop_.upper_bound(after_rank);
  if (stop != stops_ || next == unheard_since_stop_.end()) return;
  const int peer = *next;
  lock.unlock();
  member_.ask(peer, {}, member_.settings().silence / 2, [this, peer, stop](const Outcome& outcome) {
    if (outcome.kind == Outcome::Kind::answered &&
        outcome.reply.report.shrinks <= member_.shrinks()) {
      const std::lock_guard answered(mutex_);
      if (stop == stops_) unheard_since_stop_.erase(peer);
    }
    probe_next(peer, stop);
  });
}

}  // namespace tutti
