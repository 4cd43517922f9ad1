#include "lib/membership/lifelines.hpp"

#include <cerrno>

namespace tutti {

struct Lifelines::Cord {
  Seat peer;
  Stream socket;
  bool was_reset = false;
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
  // Over TCP only an orderly close shows that the peer has ended, and that nothing is missing.
  bool end() {
    const bool is_orderly = errno == 0 && !cord_->was_reset;
    const bool has_ended = is_orderly || !local_address(cord_->socket.socket());
    cord_->socket = {};
    has_ended ? owner_.bury(cord_->peer, last_words_) : owner_.broken_();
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
  auto cord = std::make_shared<Cord>(Cord{peer, std::move(socket)});
  if (own_.contested > 0 || own_.committed > 0) say(*cord);
  if (has_let_go_) return;
  cords_.remove_if([](const auto& held) { return held.expired(); });
  cords_.push_back(cord);
  service_.post(desk_, std::make_unique<Vigil>(*this, std::move(cord)));
}

bool Lifelines::lacks(Seat peer) const {
  return !dead_.contains({peer.rank, peer.token}) &&
         std::ranges::none_of(cords_, [&](const auto& held) {
           const std::shared_ptr<Cord> cord = held.lock();
           return cord && cord->socket && cord->peer == peer;
         });
}

void Lifelines::bury(Seat peer, const Obituary& obituary) {
  const auto [entry, is_new] = dead_.try_emplace({peer.rank, peer.token}, obituary);
  entry->second.rank = peer.rank;
  if (is_new) ended_(peer, entry->second);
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

void Lifelines::say() {
  for (const auto& held : cords_) {
    const std::shared_ptr<Cord> cord = held.lock();
    if (cord && cord->socket) say(*cord);
  }
}

// A few bytes in an epoch never fill a socket. The kernel reports a reset once, and a read that
// follows this write would take it for an orderly close. EPIPE means that the close came first.
void Lifelines::say(Cord& cord) const {
  if (!cord.socket.write(encode(own_)) && errno != EPIPE) cord.was_reset = true;
}

void Lifelines::let_go() {
  has_let_go_ = true;
  for (const auto& held : cords_) {
    if (const std::shared_ptr<Cord> cord = held.lock()) cord->socket = {};
  }
}

}  // namespace tutti
