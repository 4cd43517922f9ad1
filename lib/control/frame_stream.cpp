#include "lib/control/frame_stream.hpp"

#include <fmt/core.h>
#include <sodium.h>

#include <algorithm>
#include <cerrno>

namespace tutti {
namespace {

constexpr uint32_t frame_magic = 0x69747574;

void start_sodium() {
  static const bool started = sodium_init() >= 0;
  if (!started) throw Failure(TUTTI_SYSTEM_ERROR, "cannot start libsodium");
}

// BLAKE2b, which is a message authentication code when it is given a key.
void keyed_hash(std::span<char> digest, std::span<const std::byte> text, const Key& key) {
  start_sodium();
  crypto_generichash(reinterpret_cast<uint8_t*>(digest.data()), digest.size(),
                     reinterpret_cast<const uint8_t*>(text.data()), text.size(),
                     reinterpret_cast<const uint8_t*>(key.data()), key.size());
}

Mac mac_of(const Key& key, const Bytes& body) {
  Mac mac;
  keyed_hash(mac, body, key);
  return mac;
}

}  // namespace

Key derive_key(std::initializer_list<std::string_view> parts) {
  Key key(crypto_generichash_KEYBYTES, 0);
  keyed_hash(key, encode(std::vector<std::string>(parts.begin(), parts.end())), {});
  return key;
}

uint64_t random_number() {
  start_sodium();
  uint64_t number = 0;
  randombytes_buf(&number, sizeof number);
  return number;
}

std::string random_text() {
  return fmt::format("{:016x}{:016x}", random_number(), random_number());
}

Frame::Frame(const Key& key, Bytes content) : mac(mac_of(key, content)), body(std::move(content)) {}

bool Frame::verify(const Key& key) const {
  return sodium_memcmp(mac_of(key, body).data(), mac.data(), mac.size()) == 0;
}

Key Frame::session_key(const Key& key) const { return derive_key({key, {mac.data(), mac.size()}}); }

void FrameStream::send(const Frame& frame) {
  const Prefix prefix{frame_magic, static_cast<uint32_t>(frame.body.size()), frame.mac};
  std::ranges::copy(std::as_bytes(std::span(&prefix, 1)), std::back_inserter(outgoing_));
  outgoing_.insert(outgoing_.end(), frame.body.begin(), frame.body.end());
  flush();
}

bool FrameStream::flush() {
  if (outgoing_.empty()) return true;
  if (ended()) return false;
  written_ += moved(stream_.write(std::span(outgoing_).subspan(written_)));
  has_written_ = has_written_ || written_ > 0;
  if (written_ < outgoing_.size()) return false;
  outgoing_ = Bytes();
  written_ = 0;
  return true;
}

std::optional<Frame> FrameStream::receive(size_t limit) {
  if (prefix_read_ < sizeof prefix_) {
    const auto rest = std::as_writable_bytes(std::span(&prefix_, 1)).subspan(prefix_read_);
    prefix_read_ += moved(stream_.read(rest));
    if (prefix_read_ < sizeof prefix_) return std::nullopt;
  }
  if (prefix_.magic != frame_magic || prefix_.length > limit) {
    error_ = EPROTO;
    return std::nullopt;
  }
  // The body grows with what has come, and not with what its length claims.
  while (body_.size() < prefix_.length) {
    const size_t before = body_.size();
    body_.resize(std::min<size_t>(prefix_.length, before + (64 << 10)));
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
