#include "lib/control/frame_stream.hpp"

#include <algorithm>
#include <cerrno>

namespace tutti {
namespace {

constexpr uint32_t frame_magic = 0x69747574;

}  // namespace

Frame::Frame(const Key& key, Bytes content) : mac(mac_of(key, content)), body(std::move(content)) {}

bool Frame::verify(const Key& key) const { return are_equal(mac_of(key, body), mac); }

Key Frame::session_key(const Key& key) const { return derive_key({key, {mac.data(), mac.size()}}); }

void FrameStream::send(const Frame& frame) {
  outgoing_.push_back(frame);
  flush();
}

bool FrameStream::flush() {
  for (; !outgoing_.empty() && !ended(); outgoing_.pop_front(), written_ = 0) {
    const Frame& frame = outgoing_.front();
    const Prefix prefix{frame_magic, static_cast<uint32_t>(frame.body.size()), frame.mac};
    const size_t of_prefix = std::min(written_, sizeof prefix);
    written_ += moved(stream_.write(std::as_bytes(std::span(&prefix, 1)).subspan(of_prefix),
                                    std::span(frame.body).subspan(written_ - of_prefix)));
    if (written_ < sizeof prefix + frame.body.size()) return false;
  }
  return outgoing_.empty();
}

std::optional<Frame> FrameStream::receive(size_t limit) {
  if (prefix_read_ < sizeof prefix_) {
    const auto rest = std::as_writable_bytes(std::span(&prefix_, 1)).subspan(prefix_read_);
    prefix_read_ += moved(stream_.read(rest));
    if (prefix_read_ < sizeof prefix_) return std::nullopt;
  }
  if (prefix_.magic != frame_magic || prefix_.length > limit) {
    end(EPROTO);
    return std::nullopt;
  }
  // The body grows with what has come, and not with what its length claims.
  while (body_.size() < prefix_.length) {
    const size_t before = body_.size();
    body_.resize(std::min<size_t>(prefix_.length, before + 4 * TlsSession::record_bytes));
    body_.resize(before + moved(stream_.read(std::span(body_).subspan(before))));
    if (body_.size() == before) return std::nullopt;
  }
  Frame frame;
  frame.mac = prefix_.mac;
  frame.body.swap(body_);
  prefix_read_ = 0;
  return frame;
}

pollfd FrameStream::entry() const { return stream_.entry(outgoing_.empty() ? POLLIN : POLLOUT); }

size_t FrameStream::moved(std::optional<size_t> result) {
  if (!result && !ended()) error_ = errno;
  return result.value_or(0);
}

}  // namespace tutti
