// A message is a header on the first connection, and then its bytes. A large message is cut into
// equal stripes, one for each connection. The kernel's buffers are the queue; what they do not take
// at once waits in the link's outbox. Between hosts each connection has a TLS session.
#include "transports/tcp/tcp.hpp"

#include <linux/sockios.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "lib/os/invariant.hpp"
#include "lib/os/lazy_memory.hpp"
#include "lib/os/socket.hpp"
#include "lib/os/tls.hpp"

namespace tutti {
namespace {

struct Header {
  uint64_t signature;
  uint64_t size;
};

// A read for a header asks for this much more, so that a small message takes one system call. A TLS
// session reads ahead by itself.
constexpr size_t read_ahead_bytes = 20 << 10;
constexpr size_t min_striped_bytes = 32 << 10;

class TcpLink final : public TransportLink {
 public:
  explicit TcpLink(const LinkRequest& request)
      : TransportLink(request),
        inbox_(sizeof(Header) + (request.sessions.empty() ? read_ahead_bytes : 0)) {
    for (const int socket : request.sockets) {
      stop_pacing_within_host(socket);
      connections_.push_back({socket});
    }
    for (size_t index = 0; index < request.sessions.size(); ++index) {
      connections_[index].tls = request.sessions[index];
      connections_[index].tls->read_ahead();
    }
    for (size_t slot = 0; slot < outbox_.size(); ++slot) {
      outbox_[slot].storage = memory_.data() + (1 + slot) * max_message_bytes;
    }
  }

  bool has_room(size_t /*size*/) override {
    if (queued_ - flushed() == link_depth) flush();
    return queued_ - flushed() < link_depth;
  }

  std::byte* reserve(size_t size) override { return next_outgoing(size).storage; }

  const std::byte* send(uint64_t signature, std::span<const std::byte> bytes,
                        Lending lending) override {
    Outgoing& message = next_outgoing(bytes.size());
    message.header = {signature, bytes.size()};
    message.bytes = bytes;
    ++queued_;
    flush();
    if (busy() && lending == Lending::copy && bytes.data() != message.storage) {
      std::ranges::copy(bytes, message.storage);
      message.bytes = {message.storage, bytes.size()};
    }
    return bytes.data();
  }

  void flush() override {
    for (size_t connection = 0; connection < connections_.size(); ++connection)
      flush_connection(connection);
    set_busy(flushed() != queued_);
  }

  // The peer's kernel keeps what it has acknowledged, even if a reset follows.
  bool delivered() override {
    flush();
    return !busy() && std::ranges::all_of(connections_, [](const Connection& connection) {
      pollfd ended{connection.socket, 0, 0};
      int unacknowledged = 0;
      ioctl(connection.socket, SIOCOUTQ, &unacknowledged);
      return unacknowledged == 0 || poll(&ended, 1, 0) == 1;
    });
  }

  const Message* peek() override {
    if (has_message_) return &message_;
    if (buffered() < sizeof(Header) && (leaves_header_ || !read_header())) return nullptr;
    Header header{};
    std::memcpy(&header, &inbox_[begin_], sizeof header);
    if (header.size > max_message_bytes) {
      throw Failure(TUTTI_SYSTEM_ERROR, "a peer sent a message that is too long");
    }
    begin_ += sizeof header;
    message_ = {header.signature, header.size, nullptr};
    has_message_ = true;
    if (stripe(0, header.size).size == header.size && buffered() >= header.size) {
      message_.data = inbox_.data() + begin_;
      begin_ += header.size;
    }
    for (Connection& connection : connections_) connection.received = 0;
    return &message_;
  }

  const std::byte* fetch(std::byte* target) override {
    invariant(has_message_, "a TCP link has a message to fetch");
    if (target == nullptr) target = memory_.data();
    size_t received = 0;
    for (size_t connection = 0; connection < connections_.size(); ++connection)
      received += fetch_stripe(connection, target);
    if (received == message_.size) message_.data = target;
    return message_.data;
  }

  bool release() override {
    has_message_ = false;
    return true;
  }

  // Only a header tells which connections to wait on. So one that comes after this stays in its
  // socket, where it ends the sleep.
  void arm(bool receiving, std::vector<pollfd>& entries) override {
    leaves_header_ = receiving && connections_.size() > 1 && peek() == nullptr;
    for (size_t index = 0; index < connections_.size(); ++index) {
      const Connection& connection = connections_[index];
      const bool incomplete = has_message_ && message_.data == nullptr &&
                              connection.received < stripe(index, message_.size).size;
      const bool reads = receiving && (has_message_ ? incomplete : index == 0);
      const bool writes = connection.flushed != queued_;
      const auto events = static_cast<short>((reads ? POLLIN : 0) | (writes ? POLLOUT : 0));
      if (events != 0) entries.push_back({connection.socket, events, 0});
    }
  }

  // The end of a connection shows in the next read or write.
  void disarm(bool /*fired*/) override { leaves_header_ = false; }

 private:
  struct Outgoing {
    Header header;
    std::span<const std::byte> bytes;
    std::byte* storage;
  };

  struct Connection {
    int socket;
    TlsSession* tls = nullptr;
    uint64_t flushed = 0;  // Messages whose stripe the kernel has taken.
    size_t written = 0;    // Bytes of the next message.
    size_t received = 0;   // Bytes of the incoming message's stripe.
  };

  struct Stripe {
    size_t offset;
    size_t size;
  };

  [[nodiscard]] Stripe stripe(size_t connection, size_t size) const {
    if (connections_.size() == 1 || size < min_striped_bytes)
      return {0, connection == 0 ? size : 0};
    const size_t offset = size * connection / connections_.size();
    return {offset, size * (connection + 1) / connections_.size() - offset};
  }

  [[nodiscard]] uint64_t flushed() const {
    return std::ranges::min(connections_, {}, &Connection::flushed).flushed;
  }

  // An idle link starts again at its first slot, which is warm.
  Outgoing& next_outgoing(size_t size) {
    invariant(size <= max_message_bytes, "a message is within the largest size");
    if (!busy()) {
      queued_ = 0;
      for (Connection& connection : connections_) connection.flushed = 0;
    }
    invariant(queued_ - flushed() < link_depth, "a TCP link has room for a message that is sent");
    return outbox_[queued_ % link_depth];
  }

  void flush_connection(size_t index) {
    Connection& connection = connections_[index];
    for (; connection.flushed != queued_; ++connection.flushed, connection.written = 0) {
      const Outgoing& message = outbox_[connection.flushed % link_depth];
      const auto [offset, size] = stripe(index, message.bytes.size());
      const auto header = std::as_bytes(std::span(&message.header, index == 0 ? 1 : 0));
      const size_t total = header.size() + size;
      if (total == 0) continue;
      const size_t of_header = std::min(connection.written, header.size());
      const auto body = message.bytes.subspan(offset, size).subspan(connection.written - of_header);
      connection.written += write(connection, header.subspan(of_header), body);
      if (connection.written < total) return;
    }
  }

  [[nodiscard]] size_t buffered() const { return end_ - begin_; }

  bool read_header() {
    std::memmove(inbox_.data(), inbox_.data() + begin_, buffered());
    end_ -= std::exchange(begin_, 0);
    end_ += read(connections_[0], std::span(inbox_).subspan(end_), {});
    return end_ >= sizeof(Header);
  }

  // Returns how much of the stripe is there.
  size_t fetch_stripe(size_t index, std::byte* target) {
    Connection& connection = connections_[index];
    const auto [offset, size] = stripe(index, message_.size);
    if (index == 0) {
      const size_t early = std::min(buffered(), size - connection.received);
      std::memcpy(target + connection.received, inbox_.data() + begin_, early);
      begin_ += early;
      connection.received += early;
    }
    if (connection.received == size) return size;
    const std::span missing(target + offset + connection.received, size - connection.received);
    // The same read takes the next header, if it is there.
    const auto ahead = std::span(inbox_).first(index == 0 ? sizeof(Header) : 0);
    const size_t count = read(connection, missing, ahead);
    const size_t wanted = std::min(count, missing.size());
    if (index == 0) {
      begin_ = 0;
      end_ = count - wanted;
    }
    return connection.received += wanted;
  }

  size_t write(const Connection& to, std::span<const std::byte> first,
               std::span<const std::byte> second) {
    const auto count =
        to.tls != nullptr ? to.tls->write(first, second) : write_some(to.socket, first, second);
    if (!count) set_closed();
    return count.value_or(0);
  }

  size_t read(const Connection& from, std::span<std::byte> first, std::span<std::byte> second) {
    const auto count =
        from.tls != nullptr ? from.tls->read(first, second) : read_some(from.socket, first, second);
    if (!count) set_closed(errno == EBADMSG ? describe_damage(from.socket) : "");
    return count.value_or(0);
  }

  // Room for a message that is fetched with no target, and then for each slot of the outbox.
  LazyMemory memory_{(1 + link_depth) * max_message_bytes};
  std::vector<Connection> connections_;
  std::array<Outgoing, link_depth> outbox_{};
  uint64_t queued_ = 0;

  std::vector<std::byte>
      inbox_;  // What was read ahead on the first connection lies in [begin_, end_).
  size_t begin_ = 0;
  size_t end_ = 0;
  Message message_{};
  bool has_message_ = false;
  bool leaves_header_ = false;
};

class TcpTransport final : public Transport {
 public:
  std::unique_ptr<TransportLink> connect(const LinkRequest& request) override {
    return std::make_unique<TcpLink>(request);
  }
};

}  // namespace

std::unique_ptr<Transport> make_tcp_transport() { return std::make_unique<TcpTransport>(); }

}  // namespace tutti
