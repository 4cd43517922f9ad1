// One end of a TLS 1.3 connection on a non-blocking socket. The ends prove that they know one
// pre-shared key (PSK), and an ephemeral exchange gives the connection keys of its own. There are
// no certificates. OpenSSL does all the cryptography; this moves its records to and from the
// socket.
//
// A record never spans two of the writer's pieces, and the reader asks for the same pieces. So no
// plain text waits here, and a record that claims more bytes than are due is known to be damaged,
// where it would otherwise be awaited for ever.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

struct ssl_st;

namespace tutti {

struct Psk {
  std::string identity;  // It travels in plain text, and tells the server which key to take.
  std::string secret;    // 32 bytes.
};

// What to tell the user when a session on this socket has ended with EBADMSG.
std::string describe_damage(int socket);

class TlsSession {
 public:
  // A client's first byte.
  static constexpr std::byte handshake_record{22};
  // The most that a record holds. A reader may ask for a longer piece in multiples of it.
  static constexpr size_t record_bytes = 16 << 10;
  // RFC 8446 allows AES-GCM 2^24.5 full records with one key, and a job may send many more.
  static constexpr uint64_t default_records_per_key = 1 << 23;

  enum class Role : uint8_t { client, server };

  // A client has one key, and a server takes any of its `keys`. The socket outlives the session.
  TlsSession(int socket, Role role, std::vector<Psk> keys,
             uint64_t records_per_key = default_records_per_key);
  TlsSession(const TlsSession&) = delete;
  TlsSession& operator=(const TlsSession&) = delete;
  ~TlsSession();

  // These behave as write_some and read_some, and first drive the handshake. Bytes count as written
  // once the kernel has them, and the next write must begin with those that did not count. errno is
  // EKEYREJECTED if the ends have no key in common, and EBADMSG if a byte was changed on its way.
  std::optional<size_t> write(std::span<const std::byte> first,
                              std::span<const std::byte> second = {});
  std::optional<size_t> read(std::span<std::byte> first, std::span<std::byte> second = {});
  // What to poll for, if the caller wants `events`.
  [[nodiscard]] short poll_events(short events) const;
  // From now on a read may take more from the socket than it needs, which saves system calls. The
  // socket then shows what is left only after a read that did not get all that it asked for.
  void read_ahead() { reads_ahead_ = true; }

  [[nodiscard]] bool has_written() const { return has_written_; }
  // Whether the peer's hello was made with a right key. It may be a replay: only a peer that knows
  // the key gets as far as sending data.
  [[nodiscard]] bool has_valid_hello() const { return has_written_ && !error_; }
  // The identity of the key in use.
  [[nodiscard]] const std::string& identity() const { return keys_.front().identity; }

 private:
  friend struct TlsCallbacks;

  bool shake_hands();
  bool is_connected();
  [[nodiscard]] int handshake_error() const;
  size_t encrypt(std::span<const std::byte> piece);
  bool send_records();
  size_t decrypt(std::span<std::byte> piece);
  bool next_record(size_t most);
  bool fill(size_t size);
  void fail(int error);
  [[nodiscard]] std::optional<size_t> result(size_t moved) const;

  const int socket_;
  const Role role_;
  std::vector<Psk> keys_;
  const uint64_t records_per_key_;
  ssl_st* ssl_ = nullptr;
  bool is_established_ = false;
  int handshake_records_ = 0;
  bool has_written_ = false;
  bool lacks_key_ = false;
  std::optional<int> error_;  // The errno of a fault after which nothing can be read or written.

  // Records for the socket, of which `sent_` bytes have gone. They hold `encrypted_` plain bytes.
  std::vector<std::byte> outgoing_;
  size_t sent_ = 0;
  size_t encrypted_ = 0;
  uint64_t records_written_ = 0;

  // What has come from the socket lies in [begin_, end_).
  std::unique_ptr<std::byte[]> incoming_;
  size_t begin_ = 0;
  size_t end_ = 0;
  std::span<const std::byte> record_;  // What OpenSSL may read now.
  uint64_t records_read_ = 0;
  bool reads_ahead_ = false;
  bool is_drained_ = false;        // This read has emptied the socket.
  std::optional<int> read_error_;  // The socket's. What came before it can still be read.
};

}  // namespace tutti
