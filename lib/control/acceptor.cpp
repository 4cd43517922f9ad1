#include "lib/control/acceptor.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

#include "lib/os/log.hpp"

namespace tutti {
namespace {

// A rank that is dropped, because it was slow or strangers crowded it out, dials again.
constexpr size_t max_unknown = 128;
constexpr int max_taken_at_once = 32;
constexpr double timeout_seconds = 5;

size_t max_shaking_hands() { return std::clamp<int64_t>(sysconf(_SC_OPEN_MAX) / 8, 128, 1024); }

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
      if (unknown_.size() == max_unknown) unknown_.pop_front();
      unknown_.push_back({FrameStream(std::move(socket)), time});
      continue;
    }
    // The kernel looks for a descriptor before it looks for a connection.
    if ((errno != EMFILE && errno != ENFILE) || taken > 0) return;
    if (empty()) throw system_failure("accept a connection");
    (unknown_.empty() ? shaking_hands_ : unknown_).pop_front();
  }
}

std::vector<Incoming> Acceptor::collect(double time) {
  std::vector<Incoming> whole;
  std::deque<Accepted> waiting = std::exchange(shaking_hands_, {});
  std::ranges::move(std::exchange(unknown_, {}), std::back_inserter(waiting));
  for (Accepted& accepted : waiting) {
    if (std::optional<Frame> frame = receive(accepted)) {
      whole.push_back({std::move(accepted.frames), std::move(*frame)});
    } else if (!accepted.frames.ended() && time < accepted.since + timeout_seconds) {
      const TlsSession* tls = accepted.frames.stream().tls();
      (tls != nullptr && tls->has_valid_hello() ? shaking_hands_ : unknown_)
          .push_back(std::move(accepted));
    }
  }
  while (shaking_hands_.size() > max_shaking_hands()) shaking_hands_.pop_front();
  return whole;
}

// A stranger must not be able to fail the job, as it would where OpenSSL is set up badly.
void Acceptor::start_tls(FrameStream& frames) const try {
  std::vector<Psk> keys;
  std::ranges::transform(keys_(), std::back_inserter(keys), psk_of);
  frames.stream().start_tls(TlsSession::Role::server, std::move(keys));
} catch (const std::exception& error) {
  warn_once(TUTTI_LOG_WARN, fmt::format("a connection was dropped: {}", error.what()));
  frames.end(ECONNABORTED);
}

std::optional<Frame> Acceptor::receive(Accepted& accepted) {
  FrameStream& frames = accepted.frames;
  if (accepted.is_new) {
    // A read must not take the first byte before it is known what that is.
    if (pollfd entry = frames.entry(); poll(&entry, 1, 0) != 1) return std::nullopt;
    accepted.is_new = false;
    if (peek_byte(frames.socket()) == TlsSession::handshake_record && is_tcp(frames.socket())) {
      start_tls(frames);
      if (frames.ended()) return std::nullopt;
    }
  }
  std::optional<Frame> frame = frames.receive(max_frame_bytes);
  has_refused_ = has_refused_ || frames.error() == EKEYREJECTED;
  if (!frame || frames.stream().tls() != nullptr || !is_tcp(frames.socket()) ||
      stays_within_host(frames.socket().get())) {
    return frame;
  }
  has_refused_ = true;
  frames.send(Frame({}, encode(tls_demand)));
  frames.end(EKEYREJECTED);
  return std::nullopt;
}

void Acceptor::add_entries(std::vector<pollfd>& entries) const {
  for (const auto* queue : {&unknown_, &shaking_hands_}) {
    for (const Accepted& accepted : *queue) entries.push_back(accepted.frames.entry());
  }
}

void Acceptor::clear() {
  unknown_.clear();
  shaking_hands_.clear();
}

}  // namespace tutti
