#include "lib/os/tls.hpp"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <pthread.h>

#include <algorithm>
#include <cstring>

#include "lib/os/clock.hpp"
#include "lib/os/socket.hpp"

namespace tutti {
namespace {

constexpr size_t record_header_bytes = 5;
// The content's type, and the authentication tag.
constexpr size_t record_trailer_bytes = 17;
constexpr size_t key_update_bytes = 5;
// A handshake has at most five. OpenSSL would take a stranger's hello in millions of records.
constexpr int max_handshake_records = 16;
// What one system call moves. Less costs more calls, and more leaves the cache on its way.
constexpr size_t batch_bytes = 8 * TlsSession::record_bytes;
constexpr size_t buffer_bytes = batch_bytes + 2 * TlsSession::record_bytes;

// TLS_AES_128_GCM_SHA256. A PSK serves every cipher suite that has the same hash.
constexpr std::array<uint8_t, 2> suite_of_psk{0x13, 0x01};

// Held during every call of OpenSSL, which the application may use too. A fork waits for it, so
// that the child inherits none of OpenSSL's locks. So does OpenSSL's clean-up at exit, which the
// library's threads may outlive.
class OpenSslUse {
 public:
  OpenSslUse() {
    pthread_rwlock_rdlock(&lock);
    is_held = true;
  }
  OpenSslUse(const OpenSslUse&) = delete;
  OpenSslUse& operator=(const OpenSslUse&) = delete;
  ~OpenSslUse() {
    is_held = false;
    pthread_rwlock_unlock(&lock);
  }

  // False after the clean-up.
  explicit operator bool() const { return !is_cleaned_up; }

  static void watch_forks() {
    pthread_atfork(exclude_others, admit_others, [] {
      lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
      if (is_held) pthread_rwlock_rdlock(&lock);
    });
  }
  static void on_clean_up() {
    exclude_others();
    is_cleaned_up = true;
    admit_others();
  }

 private:
  // A signal handler may fork or exit while its own thread is in OpenSSL.
  static void exclude_others() {
    if (is_held) pthread_rwlock_unlock(&lock);
    pthread_rwlock_wrlock(&lock);
  }
  static void admit_others() {
    pthread_rwlock_unlock(&lock);
    if (is_held) pthread_rwlock_rdlock(&lock);
  }

  static inline thread_local bool is_held = false;
  static inline pthread_rwlock_t lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
  static inline bool is_cleaned_up = false;
};

void check_openssl(bool has_worked) {
  if (has_worked) return;
  const char* reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  throw Failure(TUTTI_SYSTEM_ERROR, std::string("cannot set up TLS: OpenSSL reports: ") +
                                        (reason != nullptr ? reason : "no memory"));
}

// The best of a few tries, or `forever` if this OpenSSL lacks the cipher.
double seconds_for_record(const char* name) {
  const std::unique_ptr<EVP_CIPHER, decltype(&EVP_CIPHER_free)> cipher(
      EVP_CIPHER_fetch(nullptr, name, nullptr), EVP_CIPHER_free);
  const std::unique_ptr<EVP_CIPHER_CTX, decltype(&EVP_CIPHER_CTX_free)> state(EVP_CIPHER_CTX_new(),
                                                                              EVP_CIPHER_CTX_free);
  std::vector<uint8_t> zeros(TlsSession::record_bytes);
  double best = forever;
  if (!cipher || !state ||
      EVP_EncryptInit_ex2(state.get(), cipher.get(), zeros.data(), zeros.data(), nullptr) != 1) {
    ERR_clear_error();
    return best;
  }
  for (int tries = 0, size = static_cast<int>(zeros.size()); tries < 16; ++tries) {
    const double start = now();
    EVP_EncryptUpdate(state.get(), zeros.data(), &size, zeros.data(), size);
    best = std::min(best, now() - start);
  }
  return best;
}

// The client's order counts. Which is faster depends on the CPU and on OpenSSL's version: ChaCha20
// wins where there are no AES instructions, or with AVX-512 before OpenSSL 3.1 used it for AES.
const char* suites_by_speed() {
  return seconds_for_record("AES-128-GCM") <= seconds_for_record("ChaCha20-Poly1305")
             ? "TLS_AES_128_GCM_SHA256:TLS_CHACHA20_POLY1305_SHA256"
             : "TLS_CHACHA20_POLY1305_SHA256:TLS_AES_128_GCM_SHA256";
}

SSL_SESSION* session_of(SSL* ssl, const Psk& key) {
  SSL_SESSION* session = SSL_SESSION_new();
  const auto* secret = reinterpret_cast<const uint8_t*>(key.secret.data());
  if (session != nullptr && SSL_SESSION_set1_master_key(session, secret, key.secret.size()) == 1 &&
      SSL_SESSION_set_cipher(session, SSL_CIPHER_find(ssl, suite_of_psk.data())) == 1 &&
      SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION) == 1) {
    return session;
  }
  SSL_SESSION_free(session);
  return nullptr;
}

}  // namespace

// What OpenSSL calls. It reads and writes only memory, so it never blocks or raises SIGPIPE.
struct TlsCallbacks {
  static int read(BIO* bio, char* target, size_t size, size_t* count) {
    std::span<const std::byte>& record = static_cast<TlsSession*>(BIO_get_data(bio))->record_;
    BIO_clear_retry_flags(bio);
    if (record.empty()) {
      BIO_set_retry_read(bio);
      return 0;
    }
    *count = std::min(size, record.size());
    std::memcpy(target, record.data(), *count);
    record = record.subspan(*count);
    return 1;
  }

  static int write(BIO* bio, const char* source, size_t size, size_t* count) {
    std::vector<std::byte>& outgoing = static_cast<TlsSession*>(BIO_get_data(bio))->outgoing_;
    if (outgoing.size() + size > outgoing.capacity()) return 0;
    const auto bytes = std::as_bytes(std::span(source, size));
    outgoing.insert(outgoing.end(), bytes.begin(), bytes.end());
    *count = size;
    return 1;
  }

  static long control(BIO* /*bio*/, int command, long /*number*/, void* /*pointer*/) {
    return command == BIO_CTRL_FLUSH ? 1 : 0;
  }

  static int offer_key(SSL* ssl, const EVP_MD* /*digest*/, const uint8_t** identity, size_t* size,
                       SSL_SESSION** session) {
    const Psk& key = static_cast<TlsSession*>(SSL_get_app_data(ssl))->keys_.front();
    *identity = reinterpret_cast<const uint8_t*>(key.identity.data());
    *size = key.identity.size();
    *session = session_of(ssl, key);
    return *session != nullptr ? 1 : 0;
  }

  static int find_key(SSL* ssl, const uint8_t* identity, size_t size, SSL_SESSION** session) {
    TlsSession& tls = *static_cast<TlsSession*>(SSL_get_app_data(ssl));
    const std::string_view wanted(reinterpret_cast<const char*>(identity), size);
    const auto found = std::ranges::find(tls.keys_, wanted, &Psk::identity);
    tls.lacks_key_ = found == tls.keys_.end();
    if (tls.lacks_key_) return 0;
    std::iter_swap(found, tls.keys_.begin());
    *session = session_of(ssl, tls.keys_.front());
    return *session != nullptr ? 1 : 0;
  }
};

namespace {

// Made at the first connection between hosts, so that a job on one host never starts OpenSSL.
struct TlsContext {
  TlsContext() {
    // A static destructor may still destroy a communicator. This is in vain if the application has
    // started OpenSSL first.
    check_openssl(OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, nullptr) == 1 &&
                  OPENSSL_atexit(OpenSslUse::on_clean_up) == 1);
    context = SSL_CTX_new(TLS_method());
    method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "tutti");
    // The system's configuration of OpenSSL may have set any of these otherwise.
    check_openssl(context != nullptr && method != nullptr &&
                  SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
                  SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) == 1 &&
                  SSL_CTX_set_ciphersuites(context, suites_by_speed()) == 1);
    // Every ping has a handshake, and one with P-384 takes ten times as long. An OpenSSL that lacks
    // X25519, as in FIPS mode, keeps its own list.
    if (SSL_CTX_set1_groups_list(context, "X25519:P-256:P-384") != 1) ERR_clear_error();
    SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX | SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
    SSL_CTX_set_block_padding(context, 0);
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_psk_use_session_callback(context, TlsCallbacks::offer_key);
    SSL_CTX_set_psk_find_session_callback(context, TlsCallbacks::find_key);
    BIO_meth_set_read_ex(method, TlsCallbacks::read);
    BIO_meth_set_write_ex(method, TlsCallbacks::write);
    BIO_meth_set_ctrl(method, TlsCallbacks::control);
  }

  SSL_CTX* context;
  BIO_METHOD* method;
};

}  // namespace

std::string describe_damage(int socket) {
  return "a byte was changed on the link " + describe_incoming(socket) +
         ", so TLS refused the data";
}

TlsSession::TlsSession(int socket, Role role, std::vector<Psk> keys, uint64_t records_per_key)
    : socket_(socket),
      role_(role),
      keys_(std::move(keys)),
      records_per_key_(records_per_key),
      incoming_(std::make_unique_for_overwrite<std::byte[]>(buffer_bytes)) {
  outgoing_.reserve(buffer_bytes);
  static std::once_flag once;
  std::call_once(once, OpenSslUse::watch_forks);
  const OpenSslUse openssl;
  if (!openssl) throw Failure(TUTTI_SYSTEM_ERROR, "cannot set up TLS: the process is exiting");
  static const TlsContext shared;
  std::unique_ptr<SSL, decltype(&SSL_free)> ssl(SSL_new(shared.context), SSL_free);
  BIO* bio = ssl ? BIO_new(shared.method) : nullptr;
  check_openssl(bio != nullptr);
  BIO_set_data(bio, this);
  BIO_set_init(bio, 1);
  ssl_ = ssl.release();
  SSL_set_bio(ssl_, bio, bio);
  SSL_set_app_data(ssl_, this);
  role == Role::client ? SSL_set_connect_state(ssl_) : SSL_set_accept_state(ssl_);
}

TlsSession::~TlsSession() {
  const int error = errno;
  if (const OpenSslUse openssl; openssl) SSL_free(ssl_);
  errno = error;
}

std::optional<size_t> TlsSession::write(std::span<const std::byte> first,
                                        std::span<const std::byte> second) {
  is_drained_ = false;
  if (!shake_hands()) return result(0);
  size_t written = 0;
  while (!error_ && written < first.size() + second.size()) {
    if (outgoing_.empty()) {
      if (written < first.size()) encrypted_ = encrypt(first.subspan(written));
      const size_t next = written + encrypted_;
      if (next >= first.size()) encrypted_ += encrypt(second.subspan(next - first.size()));
    }
    if (error_) break;
    if (!send_records()) return errno == EAGAIN ? std::optional(written) : std::nullopt;
    written += std::exchange(encrypted_, 0);
  }
  return result(written);
}

std::optional<size_t> TlsSession::read(std::span<std::byte> first, std::span<std::byte> second) {
  is_drained_ = false;
  if (!shake_hands()) return result(0);
  size_t count = decrypt(first);
  if (count == first.size()) count += decrypt(second);
  if (count > 0 || error_ || !read_error_) return result(count);
  errno = *read_error_;
  return std::nullopt;
}

short TlsSession::poll_events(short events) const {
  if (is_established_ || error_) return events;
  const bool awaits_connection = role_ == Role::client && !has_written_;
  return outgoing_.empty() && !awaits_connection ? POLLIN : POLLOUT;
}

// Returns whether data may follow.
bool TlsSession::shake_hands() {
  if (role_ == Role::client && !has_written_ && !is_connected()) return false;
  while (!is_established_ && !error_) {
    const OpenSslUse openssl;
    if (!openssl) {
      fail(ECONNABORTED);
    } else if (const int status = SSL_do_handshake(ssl_);
               status != 1 && SSL_get_error(ssl_, status) != SSL_ERROR_WANT_READ) {
      const int error = handshake_error();
      send_records();  // The alert.
      fail(error);
    } else if (SSL_is_init_finished(ssl_) == 1 && SSL_session_reused(ssl_) != 1) {
      fail(EKEYREJECTED);  // The peer has shown a certificate in place of the key.
    } else if (!send_records()) {
      if (errno != EAGAIN) fail(errno);
      break;
    } else if (SSL_is_init_finished(ssl_) == 1) {
      is_established_ = true;
      keys_.resize(1);
    } else if (!next_record(record_bytes)) {
      if (read_error_ && !error_) fail(*read_error_);
      break;
    } else if (++handshake_records_ > max_handshake_records) {
      fail(EPROTO);
    }
  }
  return is_established_ && !error_;
}

// A hello costs a new key pair, which an attempt that is refused does not need.
bool TlsSession::is_connected() {
  pollfd entry{socket_, POLLOUT, 0};
  if (error_ || poll(&entry, 1, 0) != 1) return false;
  if ((entry.revents & POLLERR) != 0 && !write_some(socket_, {})) fail(errno);
  return !error_;
}

// A server that lacks the key answers with an alert.
int TlsSession::handshake_error() const {
  const int reason = ERR_GET_REASON(ERR_peek_error());
  ERR_clear_error();
  const bool is_alert = reason > SSL_AD_REASON_OFFSET && reason <= SSL_AD_REASON_OFFSET + UINT8_MAX;
  if (lacks_key_ || is_alert) return EKEYREJECTED;
  return reason == SSL_R_DECRYPTION_FAILED_OR_BAD_RECORD_MAC ? EBADMSG : EPROTO;
}

// Adds records from the front of the piece until there is a batch. Returns how much they hold.
size_t TlsSession::encrypt(std::span<const std::byte> piece) {
  const OpenSslUse openssl;
  size_t done = 0;
  while (done < piece.size() && outgoing_.size() < batch_bytes && !error_) {
    const size_t size = std::min(piece.size() - done, record_bytes);
    const bool needs_key = ++records_written_ % records_per_key_ == 0;
    if (needs_key) ++records_written_;
    if (!openssl || (needs_key && SSL_key_update(ssl_, SSL_KEY_UPDATE_NOT_REQUESTED) != 1) ||
        SSL_write(ssl_, &piece[done], static_cast<int>(size)) <= 0) {
      fail(ECONNABORTED);
    }
    done += size;
  }
  return done;
}

// Returns whether all have gone. If not, errno is EAGAIN, or says how the connection has ended.
bool TlsSession::send_records() {
  if (outgoing_.empty()) return true;
  const std::optional<size_t> count = write_some(socket_, std::span(outgoing_).subspan(sent_));
  if (!count) return false;
  has_written_ = has_written_ || *count > 0;
  sent_ += *count;
  if (sent_ < outgoing_.size()) {
    errno = EAGAIN;
    return false;
  }
  outgoing_.clear();
  sent_ = 0;
  return true;
}

// Fills the front of the piece with the records that have come whole. Returns how much they held.
size_t TlsSession::decrypt(std::span<std::byte> piece) {
  size_t done = 0;
  while (done < piece.size() && !error_) {
    const size_t size = std::min(piece.size() - done, record_bytes);
    const bool is_key_due = (records_read_ + 1) % records_per_key_ == 0;
    if (!next_record(is_key_due ? key_update_bytes : size)) break;
    ++records_read_;
    const OpenSslUse openssl;
    if (!openssl) {
      fail(ECONNABORTED);
    } else if (const int count = SSL_read(ssl_, &piece[done], static_cast<int>(size)); count > 0) {
      done += count;
    } else if (!is_key_due || SSL_get_error(ssl_, count) != SSL_ERROR_WANT_READ) {
      ERR_clear_error();
      fail(EBADMSG);
    }
  }
  return done;
}

// Gives OpenSSL the next record, if it has come whole. It may hold `most` bytes.
bool TlsSession::next_record(size_t most) {
  if (!fill(record_header_bytes)) return false;
  const size_t length = size_t(incoming_[begin_ + 3]) << 8 | size_t(incoming_[begin_ + 4]);
  if (length > most + record_trailer_bytes) {
    fail(is_established_ ? EBADMSG : EPROTO);
    return false;
  }
  if (!fill(record_header_bytes + length)) return false;
  record_ = {&incoming_[begin_], record_header_bytes + length};
  begin_ += record_.size();
  return true;
}

// Returns whether `size` bytes have come.
bool TlsSession::fill(size_t size) {
  if (end_ - begin_ >= size) return true;
  if (read_error_ || (reads_ahead_ && is_drained_)) return false;
  std::memmove(incoming_.get(), incoming_.get() + begin_, end_ - begin_);
  end_ -= std::exchange(begin_, 0);
  const std::span room(&incoming_[end_], (reads_ahead_ ? buffer_bytes : size) - end_);
  const std::optional<size_t> count = read_some(socket_, room);
  if (!count) read_error_ = errno;
  is_drained_ = count != room.size();
  end_ += count.value_or(0);
  return end_ >= size;
}

// Later than the handshake no alert is sent: the end that has found the fault is to report it.
void TlsSession::fail(int error) {
  error_ = error;
  outgoing_.clear();
  sent_ = 0;
}

std::optional<size_t> TlsSession::result(size_t moved) const {
  if (!error_) return moved;
  errno = *error_;
  return std::nullopt;
}

}  // namespace tutti
