#include "lib/membership/lifelines.hpp"

namespace tutti {

struct Lifelines::Lifeline {
  MemberId peer;
  ByteStream socket;
  bool awaits_record;
  bool was_reset = false;
};

// Reads a lifeline to its end.
class Lifelines::Reader final : public Task {
 public:
  Reader(Lifelines& owner, std::shared_ptr<Lifeline> lifeline)
      : owner_(owner), lifeline_(std::move(lifeline)) {}

  [[nodiscard]] pollfd entry() const override { return lifeline_->socket.entry(POLLIN); }

  bool advance(double /*time*/) override {
    while (lifeline_->socket) {
      const auto size = lifeline_->socket.read(std::span(arriving_).subspan(arrived_));
      if (!size) return end();
      if (*size == 0) return false;
      arrived_ = (arrived_ + *size) % arriving_.size();
      if (arrived_ != 0) continue;
      record_ = decode<DeathRecord>(arriving_);
      lifeline_->awaits_record = false;
    }
    return true;
  }

 private:
  // Over TCP only an orderly close shows that the peer has ended, and that nothing is missing.
  bool end() {
    const bool is_orderly = errno == 0 && !lifeline_->was_reset;
    const bool has_ended =
        !lifeline_->awaits_record && (is_orderly || !is_tcp(lifeline_->socket.socket()));
    lifeline_->socket = {};
    has_ended ? owner_.mark_dead(lifeline_->peer, record_) : owner_.broken_();
    return true;
  }

  Lifelines& owner_;
  std::shared_ptr<Lifeline> lifeline_;
  Bytes arriving_ = encode(DeathRecord());
  size_t arrived_ = 0;
  DeathRecord record_;
};

void Lifelines::hold(MemberId peer, ByteStream socket, bool is_late) {
  if (!socket) return;
  auto lifeline = std::make_shared<Lifeline>(Lifeline{peer, std::move(socket), is_late});
  if (is_late || own_.contested > 0 || own_.committed + own_.gpu_committed > 0) publish(*lifeline);
  if (is_closed_) return;
  lifelines_.remove_if([](const auto& held) { return held.expired(); });
  lifelines_.push_back(lifeline);
  service_.post(handler_, std::make_unique<Reader>(*this, std::move(lifeline)));
}

bool Lifelines::lacks(MemberId peer) const {
  return !dead_.contains(peer) && std::ranges::none_of(lifelines_, [&](const auto& held) {
    const std::shared_ptr<Lifeline> lifeline = held.lock();
    return lifeline && lifeline->socket && lifeline->peer == peer;
  });
}

void Lifelines::mark_dead(MemberId peer, const DeathRecord& death) {
  const auto [entry, is_new] = dead_.try_emplace(peer, death);
  entry->second.rank = peer.rank;
  if (is_new) ended_(peer, entry->second);
}

std::vector<DeathRecord> Lifelines::deaths(const View& view) const {
  std::vector<DeathRecord> found;
  for (const auto& [id, death] : dead_) {
    if (view.has(id)) found.push_back(death);
  }
  return found;
}

void Lifelines::publish_contested(uint32_t epoch) {
  if (std::exchange(own_.contested, epoch + 1) <= epoch) publish();
}

void Lifelines::publish_committed(const Progress& progress) {
  own_.committed = progress.committed;
  own_.gpu_committed = progress.gpu_committed;
  publish();
}

void Lifelines::publish() {
  for (const auto& held : lifelines_) {
    const std::shared_ptr<Lifeline> lifeline = held.lock();
    if (lifeline && lifeline->socket) publish(*lifeline);
  }
}

// A few bytes in an epoch never fill a socket. The kernel reports a reset once, and a read that
// follows this write would take it for an orderly close. EPIPE means that the close came first.
void Lifelines::publish(Lifeline& lifeline) const {
  if (!lifeline.socket.write(encode(own_)) && errno != EPIPE) lifeline.was_reset = true;
}

void Lifelines::close_all() {
  is_closed_ = true;
  for (const auto& held : lifelines_) {
    if (const std::shared_ptr<Lifeline> lifeline = held.lock()) lifeline->socket = {};
  }
}

}  // namespace tutti
