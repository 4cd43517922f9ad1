#include "lib/control/lifelines.hpp"

#include <cerrno>

namespace tutti {

struct Lifelines::Cord {
  Seat peer;
  Stream socket;
};

// Reads a lifeline to its end.
class Lifelines::Vigil final : public Errand {
 public:
  Vigil(Lifelines& owner, std::shared_ptr<Cord> cord) : owner_(owner), cord_(std::move(cord)) {}

  [[nodiscard]] pollfd entry() const override { return cord_->socket.entry(POLLIN); }

  bool advance(double /*time*/) override {
    while (cord_->socket) {
      const auto size = cord_->socket.read(std::span(arriving_).subspan(arrived_));
      if (!size) return end();
      if (*size == 0) return false;
      arrived_ = (arrived_ + *size) % arriving_.size();
      if (arrived_ == 0) last_words_ = decode<Obituary>(arriving_);
    }
    return true;
  }

 private:
  // Only an orderly close shows that nothing is missing before it.
  bool end() {
    if (errno == 0) owner_.bury(cord_->peer, last_words_);
    return true;
  }

  Lifelines& owner_;
  std::shared_ptr<Cord> cord_;
  Bytes arriving_ = encode(Obituary());
  size_t arrived_ = 0;
  Obituary last_words_;
};

void Lifelines::hold(Seat peer, Stream socket) {
  if (!socket) return;
  if (own_.contested > 0 || own_.committed > 0) socket.write(encode(own_));
  if (has_let_go_) return;
  auto cord = std::make_shared<Cord>(Cord{peer, std::move(socket)});
  cords_.remove_if([](const auto& held) { return held.expired(); });
  cords_.push_back(cord);
  service_.post(desk_, std::make_unique<Vigil>(*this, std::move(cord)));
}

bool Lifelines::holds(Seat peer) const {
  return std::ranges::any_of(cords_, [&](const auto& held) {
    const std::shared_ptr<Cord> cord = held.lock();
    return cord && cord->peer == peer;
  });
}

void Lifelines::bury(Seat peer, const Obituary& obituary) {
  const auto [entry, is_new] = dead_.try_emplace({peer.rank, peer.token}, obituary);
  entry->second.rank = peer.rank;
  if (is_new) ended_(peer);
}

std::vector<Obituary> Lifelines::obituaries(const View& view) const {
  std::vector<Obituary> found;
  for (const auto& [seat, obituary] : dead_) {
    if (view.has({seat.first, seat.second})) found.push_back(obituary);
  }
  return found;
}

void Lifelines::say_contested(uint32_t epoch) {
  if (std::exchange(own_.contested, epoch + 1) <= epoch) say();
}

void Lifelines::say_committed(uint64_t committed) {
  own_.committed = committed;
  say();
}

// A few bytes in an epoch never fill a socket.
void Lifelines::say() {
  for (const auto& held : cords_) {
    const std::shared_ptr<Cord> cord = held.lock();
    if (cord && cord->socket) cord->socket.write(encode(own_));
  }
}

void Lifelines::let_go() {
  has_let_go_ = true;
  for (const auto& held : cords_) {
    if (const std::shared_ptr<Cord> cord = held.lock()) cord->socket = {};
  }
}

}  // namespace tutti
