// Framing: a greeting line, then for each message four big-endian words and its text.
#include "tools/run/message_stream.hpp"

#include <arpa/inet.h>
#include <fmt/core.h>

#include <array>
#include <cstring>
#include <stdexcept>

namespace tutti::run {
namespace {

// Every version must send this text, so that each can report a mismatch with any other.
constexpr std::string_view greeting = "tutti-run channel, version ";
constexpr std::string_view version = TUTTI_VERSION;
constexpr size_t max_text_bytes = 1 << 24;

using Header = std::array<uint32_t, 4>;  // kind, rank, value, length of the text

}  // namespace

MessageStream::MessageStream(Descriptor reader, Descriptor writer, std::string other_end)
    : reader_(std::move(reader)),
      writer_(std::move(writer)),
      other_end_(std::move(other_end)),
      outgoing_(fmt::format("{}{}\n", greeting, version)) {
  make_nonblocking(reader_);
  make_nonblocking(writer_);
}

void MessageStream::send(const Message& message) {
  if (!writer_) return;
  const Header header{htonl(uint32_t(message.kind)), htonl(message.rank), htonl(message.value),
                      htonl(message.text.size())};
  outgoing_.append(reinterpret_cast<const char*>(header.data()), sizeof header);
  outgoing_ += message.text;
}

void MessageStream::close() {
  reader_ = Descriptor();
  writer_ = Descriptor();
  outgoing_.clear();
}

void MessageStream::watch(Poller& poller, std::function<void(const Message&)> on_message) {
  if (Clock::now() >= next_heartbeat()) {
    // Silence is counted in heartbeats, so time during which this process was stopped is left out.
    next_heartbeat_ = Clock::now() + std::chrono::seconds(1);
    if (is_flushed()) send({Kind::heartbeat});
    ++silent_seconds_;
    if (went_silent()) close();
  }
  if (reader_) {
    poller.watch(reader_.get(), POLLIN,
                 [this, on_message = std::move(on_message)] { receive(on_message); });
  }
  if (!is_flushed()) {
    poller.watch(writer_.get(), POLLOUT, [this] {
      if (write_some(writer_.get(), outgoing_)) return;
      writer_ = Descriptor();  // what the other end said last can still be read
      outgoing_.clear();
    });
  }
}

void MessageStream::receive(const std::function<void(const Message&)>& on_message) {
  const std::optional<std::string> bytes = read_some(reader_.get());
  if (!bytes) {
    reader_ = Descriptor();
    return;
  }
  silent_seconds_ = 0;
  incoming_ += *bytes;
  if (!greeted_ && !find_greeting()) return;
  for (Header header; incoming_.size() >= sizeof header;) {
    std::memcpy(header.data(), incoming_.data(), sizeof header);
    for (uint32_t& word : header) word = ntohl(word);
    const auto [kind, rank, value, length] = header;
    if (kind > uint32_t(Kind::heartbeat) || length > max_text_bytes) {
      throw std::runtime_error("another program writes to the connection from " + other_end_);
    }
    if (incoming_.size() < sizeof header + length) return;
    const Message message{Kind(kind), int(rank), int(value),
                          incoming_.substr(sizeof header, length)};
    incoming_.erase(0, sizeof header + length);
    if (message.kind != Kind::heartbeat) on_message(message);
  }
}

// Skips whatever a remote shell's startup files print.
bool MessageStream::find_greeting() {
  for (size_t end = 0; !greeted_ && (end = incoming_.find('\n')) != std::string::npos;) {
    const std::string line = incoming_.substr(0, end);
    incoming_.erase(0, end + 1);
    const size_t start = line.find(greeting);
    if (start == std::string::npos) continue;
    if (const std::string other = line.substr(start + greeting.size()); other != version) {
      throw std::runtime_error(
          fmt::format("{} runs tutti-run {}, and this host {}", other_end_, other, version));
    }
    greeted_ = true;
  }
  if (incoming_.size() > max_text_bytes) incoming_.clear();
  return greeted_;
}

}  // namespace tutti::run
