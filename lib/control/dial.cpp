#include "lib/control/dial.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace tutti {
namespace {

constexpr double connect_seconds = 0.3;
constexpr double pause_seconds = 0.02;

}  // namespace

Dial::Dial(Route route, const Key& key, Bytes request, size_t answer_limit)
    : route_(std::move(route)),
      key_(key),
      request_(key, std::move(request)),
      session_key_(request_.session_key(key)),
      answer_limit_(answer_limit),
      errors_(route_.addresses.size(), untried) {}

Dial::State Dial::advance(double time) {
  if (route_.addresses.empty()) return State::absent;
  while (frames_ || current_ > 0 || time >= due_) {
    if (!frames_) start(time);
    const std::optional<int> error = frames_ ? continue_attempt(time) : errno;
    if (!error) break;
    if (*error == 0) return State::answered;
    errors_[current_] = *error;
    is_repeat_ = !is_repeat_ && should_repeat(*error);
    frames_.reset();
    if (is_repeat_) {
      due_ = time;
      continue;
    }
    const bool busy = is_only_busy(*error);
    if (!busy && ++current_ < errors_.size() && !(route_.proven && first_refused())) continue;
    // Only the first address can show that the peer is gone. The others may lead to other hosts.
    if (!busy && first_refused()) {
      return std::ranges::count(errors_, EKEYREJECTED) > 0 ? State::rejected : State::absent;
    }
    current_ = 0;
    due_ = time + pause_seconds * std::min(++round_, 25);
  }
  return State::pending;
}

void Dial::start(double time) {
  ByteStream stream =
      current_ == 0 && route_.in_process ? route_.in_process() : start_connecting(address());
  if (!stream) {
    throw_if_shortage("open a socket");
    return;
  }
  if (!stream.is_in_process() && address().family != Address::Family::local &&
      (route_.is_remote || !stays_within_host(stream.socket().get(), address()))) {
    stream.start_tls(TlsSession::Role::client, {psk_of(key_)});
  }
  frames_.emplace(std::move(stream));
  frames_->send(request_);
  due_ = time + connect_seconds * (1 << std::min(round_, 4));
}

std::optional<int> Dial::continue_attempt(double time) {
  if (frames_->flush()) {
    if (std::optional<Frame> frame = frames_->receive(answer_limit_)) {
      if (frame->verify(session_key_)) {
        answer_ = std::move(frame->body);
        return 0;
      }
      if (frame->body == encode(tls_demand)) return ENOPROTOOPT;
      // A socket that tries a free port of its own host may be given that port, and hear itself.
      return frame->mac == request_.mac ? ECONNREFUSED : EKEYREJECTED;
    }
  }
  if (frames_->ended()) return frames_->error() == 0 ? ECONNRESET : frames_->error();
  // A connected attempt has no timeout: the kernel accepts for a stopped process, which answers
  // later.
  if (!frames_->has_written() && time >= due_) return ETIMEDOUT;
  return std::nullopt;
}

// A listener behind a forwarded port sees that a connection to loopback has come from elsewhere,
// and demands TLS. One changed byte in a handshake looks like another key, and so like a peer's
// end.
bool Dial::should_repeat(int error) {
  if (error == ENOPROTOOPT) return !std::exchange(route_.is_remote, true);
  return error == EKEYREJECTED && frames_->stream().tls() != nullptr;
}

bool Dial::first_refused() const {
  return errors_.front() == ECONNREFUSED || errors_.front() == EKEYREJECTED;
}

// A Unix listener's backlog is full, or it has dropped a connection to make room. To go on to the
// next address would give two ranks of one host a TCP link for good.
bool Dial::is_only_busy(int error) const {
  return address().family == Address::Family::local &&
         (error == EAGAIN || error == ECONNRESET || error == EPIPE);
}

pollfd Dial::entry() const { return frames_ ? frames_->entry() : pollfd{-1, 0, 0}; }

std::string Dial::attempts() const {
  std::vector<std::string> lines;
  for (size_t index = 0; index < errors_.size(); ++index) {
    const bool open = index == current_ && frames_;
    const int error = errors_[index];
    if (error == untried && !open) continue;
    std::string result = std::generic_category().message(error == untried ? ETIMEDOUT : error);
    if (error == EKEYREJECTED) result = "somebody else listens there";
    if (error == EBADMSG) result = "a byte was changed on the link";
    if (open && connected()) result = "connected, but no answer";
    lines.push_back(fmt::format("{} ({})", route_.addresses[index].text(), result));
  }
  return fmt::format("{}", fmt::join(lines, ", "));
}

}  // namespace tutti
