#include "lib/control/acceptor.hpp"

#include <cerrno>

namespace tutti {
namespace {

// A rank that is dropped, because it was slow or strangers crowded it out, dials again.
constexpr size_t max_waiting = 128;
constexpr int max_admitted_at_once = 32;
constexpr double timeout_seconds = 5;

}  // namespace

void Acceptor::admit(const Descriptor& listener, double time) {
  for (int admitted = 0; admitted < max_admitted_at_once; ++admitted) {
    if (Descriptor socket = accept_from(listener)) {
      if (waiting_.size() == max_waiting) waiting_.pop_front();
      waiting_.push_back({FrameStream(std::move(socket)), time});
      continue;
    }
    // The kernel looks for a descriptor before it looks for a caller.
    if ((errno != EMFILE && errno != ENFILE) || admitted > 0) return;
    if (waiting_.empty()) throw system_failure("accept a connection");
    waiting_.pop_front();
  }
}

std::vector<Incoming> Acceptor::collect(double time) {
  std::vector<Incoming> visits;
  std::deque<Caller> still_waiting;
  for (Caller& caller : waiting_) {
    if (std::optional<Frame> frame = caller.frames.receive(max_frame_bytes)) {
      visits.push_back({std::move(caller.frames), std::move(*frame)});
    } else if (!caller.frames.ended() && time < caller.since + timeout_seconds) {
      still_waiting.push_back(std::move(caller));
    }
  }
  waiting_.swap(still_waiting);
  return visits;
}

void Acceptor::add_entries(std::vector<pollfd>& entries) const {
  for (const Caller& caller : waiting_) entries.push_back(caller.frames.entry());
}

}  // namespace tutti
