#include "lib/bootstrap/card_tree.hpp"

#include <utility>

namespace tutti {

class CardTree::Counter final : public Handler {
 public:
  Counter(Service& service, Roster roster) : service_(service), roster_(std::move(roster)) {}

  [[nodiscard]] const Roster& roster() const override { return roster_; }

  void serve(const Request& request, FrameStream frames, const Key& session_key) override {
    if (request.from <= 0 || parent_of(request.from) != roster_.rank) return;
    children_.insert_or_assign(request.from, Child{std::move(frames), session_key});
    answer_children();
  }

  void take(Bytes cards) {
    cards_ = std::move(cards);
    answer_children();
  }

  void fail_here(const Failure& failure) override {
    const std::lock_guard lock(mutex_);
    failure_ = failure;
  }

  void check() const {
    const std::lock_guard lock(mutex_);
    if (failure_) throw Failure(*failure_);
  }

 private:
  struct Child {
    FrameStream frames;
    Key session_key;
  };

  void answer_children() {
    if (cards_.empty()) return;
    for (auto& [rank, child] : std::exchange(children_, {})) {
      service_.answer(*this, std::move(child.frames), Frame(child.session_key, cards_));
    }
  }

  Service& service_;
  const Roster roster_;
  mutable std::mutex mutex_;
  std::optional<Failure> failure_;

  // The service thread's.
  std::map<int, Child> children_;
  Bytes cards_;
};

// The job's own number is for its communicator, which opens while the relay is still needed.
CardTree::CardTree(Service& service, uint64_t job, const Key& key, int rank)
    : service_(service),
      counter_(std::make_shared<Counter>(service, Roster{.id = ~job, .key = key, .rank = rank})) {
  service_.open(counter_);
}

CardTree::~CardTree() { service_.close(*counter_); }

Dial CardTree::ask_parent(Route route, size_t limit) const {
  const Roster& own = counter_->roster();
  const Request request{.communicator = own.id, .to = parent_of(own.rank), .from = own.rank};
  return {std::move(route), own.key, encode(request), limit};
}

void CardTree::offer(Bytes cards) {
  service_.post(*counter_, [counter = counter_.get(), cards = std::move(cards)]() mutable {
    counter->take(std::move(cards));
  });
}

void CardTree::check() const { counter_->check(); }

}  // namespace tutti
