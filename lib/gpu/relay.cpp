#include "lib/gpu/relay.hpp"

#include "lib/communicator/split.hpp"
#include "lib/os/log.hpp"

namespace tutti::device {

Relay::Relay(Communicator& comm, const Circle& circle, std::function<void()> wake)
    : comm_(comm),
      seat_(circle.seat()),
      wake_(std::move(wake)),
      buffer_bytes_(std::max<size_t>(circle.buffer_bytes() / 16, comm.size() * cuda::pack_bytes)),
      buffers_(make_pinned(circle.gpu(), 4 * buffer_bytes_)),
      whole_(make_part(0)),
      rail_(circle.size() > 1 ? make_part(circle.index()) : nullptr) {}

Relay::Part Relay::make_part(int color) { return Part(split(comm_, color, 0, nullptr)); }

Relay::~Relay() {
  if (comm_.control().failure.is_set()) release();
}

// Every leg has been delivered, or else the communicator has failed and says so itself.
void Relay::EndPart::operator()(Communicator* part) const {
  try {
    part->destroy();
  } catch (const Failure&) {
  }
}

Relay::Leg Relay::next_leg() const {
  const uint64_t number = added_ + 1;
  std::byte* in = buffers_.get() + number % 2 * 2 * buffer_bytes_;
  return {number, in, in + buffer_bytes_};
}

void Relay::add(WorkHandle work) {
  const std::lock_guard lock(mutex_);
  legs_.push_back(std::move(work));
  ++added_;
}

Work* Relay::leg_at(uint64_t number) {
  const std::lock_guard lock(mutex_);
  return legs_[number - delivered_ - 1].get();
}

bool Relay::advance() {
  const uint64_t before = posted_ + delivered_;
  while (posted_ < word(seat_.staged)) {
    Work& leg = *leg_at(posted_ + 1);
    Communicator& part = leg.communicator();
    try {
      part.post(leg);
    } catch (const Failure&) {
      pass_on(part.control().failure.cause(), part);
      return true;
    }
    ++posted_;
    const auto wake = [](void* self, tutti_status, const char*) {
      static_cast<Relay*>(self)->wake_();
    };
    part.on_done(leg, wake, this);
  }
  while (delivered_ < posted_) {
    const Work& leg = *leg_at(delivered_ + 1);
    if (!leg.is_done()) break;
    if (leg.failure()) {
      pass_on(*leg.failure(), leg.communicator());
      return true;
    }
    const std::lock_guard lock(mutex_);
    legs_.pop_front();
    word(seat_.delivered) = ++delivered_;
  }
  return posted_ + delivered_ != before;
}

void Relay::pass_on(const Failure& failure, Communicator& part) {
  constexpr double answer_seconds = 2;
  ControlPlane& control = comm_.control();
  // A part knows only of legs. The communicator's own histories can spell out the calls.
  for (int step = 1; failure.status() == TUTTI_MISMATCH && step < comm_.size(); ++step) {
    if (!control.failure.is_set())
      control.endpoint.ping_and_wait((comm_.rank() + step) % comm_.size(), answer_seconds);
  }
  // A rail numbers its ranks anew.
  std::string text = failure.what();
  const Roster& theirs = part.control().roster();
  const Roster& ours = control.roster();
  for (int rank = 0; rank < theirs.size(); ++rank) {
    const std::string name = theirs.describe(rank);
    if (const size_t at = text.find(name); at != std::string::npos) {
      const auto same = std::ranges::find(ours.card_of_rank, theirs.card_of_rank[rank]);
      text.replace(at, name.size(), ours.describe(same - ours.card_of_rank.begin()));
    }
  }
  control.failure.set({failure.status(), text});
}

void Relay::release() {
  word(seat_.delivered) = added_;
  for (Communicator* part : {whole_.get(), rail_.get()}) {
    if (part != nullptr && !part->control().failure.is_set()) {
      part->control().failure.set(comm_.control().failure.cause());
    }
  }
}

}  // namespace tutti::device
