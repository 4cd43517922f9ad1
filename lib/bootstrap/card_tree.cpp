#include "lib/bootstrap/card_tree.hpp"

#include <utility>

namespace tutti {

class Relay::Counter final : public Desk {
 public:
  Counter(Service& service, Roster roster) : service_(service), roster_(std::move(roster)) {}

  [[nodiscard]] const Roster& roster() const override { return roster_; }

  void serve(const Request& request, Channel channel, const Key& session_key) override {
    if (request.from <= 0 || parent_of(request.from) != roster_.rank) return;
    children_.insert_or_assign(request.from, Child{std::move(channel), session_key});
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
    Channel channel;
    Key session_key;
  };

  void answer_children() {
    if (cards_.empty()) return;
    for (auto& [rank, child] : std::exchange(children_, {})) {
      service_.answer(*this, std::move(child.channel), Frame(child.session_key, cards_));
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
Relay::Relay(Service& service, uint64_t job, const Key& key, int rank)
    : service_(service),
      counter_(std::make_shared<Counter>(service, Roster{.id = ~job, .key = key, .rank = rank})) {
  service_.open(counter_);
}

Relay::~Relay() { service_.close(*counter_); }

Dial Relay::ask_parent(Route route, size_t limit) const {
  const Roster& own = counter_->roster();
  const Request request{.communicator = own.id, .to = parent_of(own.rank), .from = own.rank};
  return {std::move(route), own.key, encode(request), limit};
}

void Relay::offer(Bytes cards) {
  service_.post(*counter_, [counter = counter_.get(), cards = std::move(cards)]() mutable {
    counter->take(std::move(cards));
  });
}

void Relay::check() const { counter_->check(); }

}  // namespace tutti
