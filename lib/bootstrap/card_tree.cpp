#include "lib/bootstrap/card_tree.hpp"

namespace tutti {

class CardTree::Parent final : public Handler {
 public:
  Parent(Service& service, Roster roster) : service_(service), roster_(std::move(roster)) {}

  [[nodiscard]] const Roster& roster() const override { return roster_; }

  void serve(const Request& request, Incoming incoming) override {
    if (request.from <= roster_.rank) return;
    children_.insert_or_assign(request.from, std::move(incoming));
    answer_children();
  }

  void take(Bytes cards) {
    cards_ = std::move(cards);
    answer_children();
  }

  void on_error(const Failure& failure) override {
    const std::lock_guard lock(mutex_);
    failure_ = failure;
  }

  void check() const {
    const std::lock_guard lock(mutex_);
    if (failure_) throw Failure(*failure_);
  }

 private:
  void answer_children() {
    if (cards_.empty()) return;
    for (auto& [rank, child] : std::exchange(children_, {})) {
      service_.reply(*this, std::move(child), cards_);
    }
  }

  Service& service_;
  const Roster roster_;
  mutable std::mutex mutex_;
  std::optional<Failure> failure_;

  // Only the service thread touches these.
  std::map<int, Incoming> children_;
  Bytes cards_;
};

// The job's own id is for its communicator, which opens while the tree is still needed.
CardTree::CardTree(Service& service, uint64_t job, const Key& key, int rank, int fan_out)
    : service_(service),
      fan_out_(fan_out),
      parent_(std::make_shared<Parent>(service, Roster{.id = ~job, .key = key, .rank = rank})) {
  service_.open(parent_);
}

CardTree::~CardTree() { service_.close(*parent_); }

Dial CardTree::ask_parent(Route route, size_t limit) const {
  const Roster& own = parent_->roster();
  const Request request{.communicator = own.id, .to = parent_of(own.rank), .from = own.rank};
  return {std::move(route), own.key, encode(request), limit};
}

void CardTree::offer(Bytes cards) {
  service_.post(*parent_, [parent = parent_.get(), cards = std::move(cards)]() mutable {
    parent->take(std::move(cards));
  });
}

void CardTree::check() const { parent_->check(); }

}  // namespace tutti
