#include "lib/control/acceptor.hpp"

#include <fmt/core.h>

namespace tutti {
namespace {

// A rank that is dropped, because it was slow or strangers crowded it out, dials again.
constexpr size_t max_waiting = 128;
constexpr int max_taken_at_once = 32;
constexpr double timeout_seconds = 5;

}  // namespace

Listener open_listener(const Address& host, std::span<const int> ports) {
  static constexpr std::array any_port{0};
  for (const int port : ports.empty() ? any_port : ports) {
    if (Descriptor socket = listen_at(host.with_port(port))) {
      const uint16_t bound = local_address(socket).value_or(Address()).port;
      return {host.with_port(bound), std::move(socket)};
    }
    if (errno != EADDRINUSE) throw system_failure("listen at " + host.with_port(port).text());
  }
  throw Failure(TUTTI_SYSTEM_ERROR,
                fmt::format("all {} ports of the setting `ports` are busy; each process needs one",
                            ports.size()));
}

void Acceptor::accept(const Descriptor& listener, double time) {
  for (int taken = 0; taken < max_taken_at_once; ++taken) {
    if (Descriptor socket = accept_from(listener)) {
      if (waiting_.size() == max_waiting) waiting_.pop_front();
      waiting_.push_back({FrameStream(std::move(socket)), time});
      continue;
    }
    // The kernel looks for a descriptor before it looks for a connection.
    if ((errno != EMFILE && errno != ENFILE) || taken > 0) return;
    if (waiting_.empty()) throw system_failure("accept a connection");
    waiting_.pop_front();
  }
}

std::vector<Incoming> Acceptor::collect(double time) {
  std::vector<Incoming> whole;
  std::deque<Accepted> still_waiting;
  for (Accepted& accepted : waiting_) {
    if (std::optional<Frame> frame = accepted.frames.receive(max_frame_bytes)) {
      whole.push_back({std::move(accepted.frames), std::move(*frame)});
    } else if (!accepted.frames.ended() && time < accepted.since + timeout_seconds) {
      still_waiting.push_back(std::move(accepted));
    }
  }
  waiting_.swap(still_waiting);
  return whole;
}

void Acceptor::add_entries(std::vector<pollfd>& entries) const {
  for (const Accepted& accepted : waiting_) entries.push_back(accepted.frames.entry());
}

}  // namespace tutti
