// One end of a non-blocking byte stream between two ranks: a socket, with or without TLS, or a
// queue in memory if both ranks are in one process. The queue takes no descriptor, of which n
// threads would need n².
#pragma once

#include <array>
#include <optional>

#include "lib/os/descriptor.hpp"
#include "lib/os/tls.hpp"

namespace tutti {

class ByteStream {
 public:
  ByteStream() = default;
  ByteStream(Descriptor socket) : socket_(std::move(socket)) {}
  // Nothing wakes the reader of such a pair, so one thread drives both ends. Any thread may close
  // one.
  static std::array<ByteStream, 2> pair_in_process();

  explicit operator bool() const { return socket_ || end_; }
  [[nodiscard]] bool is_in_process() const { return end_ != nullptr; }
  // The descriptor is empty within a process.
  [[nodiscard]] const Descriptor& socket() const { return socket_; }

  // Call before the first byte. The ends must then write and read in the same pieces.
  void start_tls(TlsSession::Role role, std::vector<Psk> keys);
  // Null for plain text.
  [[nodiscard]] TlsSession* tls() const { return tls_.get(); }
  // Whether any byte has gone, which shows that the socket has connected.
  [[nodiscard]] bool has_written() const { return tls_ ? tls_->has_written() : has_written_; }

  // These behave as write_some and read_some.
  std::optional<size_t> write(std::span<const std::byte> first,
                              std::span<const std::byte> second = {});
  std::optional<size_t> read(std::span<std::byte> bytes);
  // Within a process the entry has no descriptor, and its `revents` are set already.
  [[nodiscard]] pollfd entry(short events) const;

  // Only within a process: passes an object, as SCM_RIGHTS passes a descriptor.
  void send_object(std::shared_ptr<void> object);
  // Null while none has come. Throws TUTTI_PEER_LOST if the other end has closed without one.
  std::shared_ptr<void> receive_object();

 private:
  struct Queue;
  struct End;
  struct Close {
    void operator()(End* end) const;
  };

  std::optional<size_t> write_in_process(std::span<const std::byte> first,
                                         std::span<const std::byte> second);

  Descriptor socket_;
  std::unique_ptr<TlsSession> tls_;
  std::unique_ptr<End, Close> end_;
  bool has_written_ = false;
};

}  // namespace tutti
