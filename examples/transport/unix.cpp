// A whole transport, as small as one can be: it copies every message, and sends it over a Unix
// stream socket, one for each direction. Between two hosts `join` fails, and tutti falls back.
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <deque>
#include <system_error>
#include <tutti/module.hpp>

namespace {

using Bytes = std::vector<std::byte>;

struct Header {
  uint64_t signature;
  uint64_t size;
};

int checked(int result, const char* what) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), what);
  return result;
}

struct Socket {
  explicit Socket(int opened = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0))
      : number(checked(opened, "cannot open a socket")) {}
  Socket(const Socket&) = delete;
  ~Socket() { close(number); }

  int number;
};

class UnixLink final : public tutti::TransportLink {
 public:
  // Given no name, the kernel chooses one.
  UnixLink(const tutti::LinkRequest& request, int buffer_bytes) : TransportLink(request) {
    const sockaddr unnamed{AF_UNIX, {}};
    checked(bind(listener_.number, &unnamed, sizeof unnamed.sa_family), "cannot bind");
    checked(listen(listener_.number, 1), "cannot listen");
    checked(setsockopt(out_.number, SOL_SOCKET, SO_SNDBUF, &buffer_bytes, sizeof buffer_bytes),
            "cannot size a buffer");
  }

  [[nodiscard]] std::string address() const override {
    sockaddr_un name{};
    socklen_t size = sizeof name;
    getsockname(listener_.number, reinterpret_cast<sockaddr*>(&name), &size);
    return {reinterpret_cast<const char*>(&name), size};
  }

  bool join(std::string_view peer_address) override {
    sockaddr_un name{};
    const size_t size = peer_address.copy(reinterpret_cast<char*>(&name), sizeof name);
    checked(connect(out_.number, reinterpret_cast<sockaddr*>(&name), size), "cannot connect");
    return true;
  }

  bool has_room(size_t /*size*/) override {
    flush();
    return outbox_.size() < tutti::link_depth;
  }

  std::byte* reserve(size_t size) override {
    slot_.resize(size);
    return slot_.data();
  }

  const std::byte* send(uint64_t signature, std::span<const std::byte> bytes,
                        tutti::Lending /*lending*/) override {
    const Header header{signature, bytes.size()};
    Bytes& message = outbox_.emplace_back(sizeof header + bytes.size());
    std::memcpy(message.data(), &header, sizeof header);
    std::ranges::copy(bytes, message.data() + sizeof header);
    flush();
    return bytes.data();
  }

  void flush() override {
    for (; !outbox_.empty(); outbox_.pop_front(), written_ = 0) {
      const std::span rest = std::span(outbox_.front()).subspan(written_);
      written_ += moved(::send(out_.number, rest.data(), rest.size(), MSG_NOSIGNAL));
      if (written_ < outbox_.front().size()) break;
    }
    set_busy(!outbox_.empty());
  }

  const tutti::Message* peek() override {
    if (!read_up_to(sizeof(Header))) return nullptr;
    Header header{};
    std::memcpy(&header, inbox_.data(), sizeof header);
    if (header.size > tutti::max_message_bytes) throw std::length_error("a message is too long");
    if (!read_up_to(sizeof header + header.size)) return nullptr;
    message_ = {header.signature, header.size, inbox_.data() + sizeof header};
    return &message_;
  }

  bool release() override {
    read_ = 0;
    return true;
  }

  void arm(bool receiving, std::vector<pollfd>& entries) override {
    if (receiving) entries.push_back({in_ ? in_->number : listener_.number, POLLIN, 0});
    if (busy()) entries.push_back({out_.number, POLLOUT, 0});
    entries.push_back(hang_up_entry());
  }

  void disarm(bool fired) override {
    if (fired && peer_is_gone()) set_closed();
  }

 private:
  bool read_up_to(size_t size) {
    if (read_ >= size) return true;
    if (!in_) accept_peer();
    inbox_.resize(std::max(inbox_.size(), size));
    read_ += moved(recv(in_->number, inbox_.data() + read_, size - read_, 0));
    return read_ == size;
  }

  // The peer has joined by now. Anyone on the host could have connected, though.
  void accept_peer() {
    in_.emplace(accept4(listener_.number, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    ucred caller{};
    socklen_t size = sizeof caller;
    checked(getsockopt(in_->number, SOL_SOCKET, SO_PEERCRED, &caller, &size),
            "cannot ask who called");
    if (caller.uid != geteuid()) throw std::runtime_error("another user has connected");
  }

  size_t moved(ssize_t result) {
    if (result == 0 || (result < 0 && errno != EAGAIN && errno != EINTR)) set_closed();
    return std::max<ssize_t>(result, 0);
  }

  Socket listener_;
  Socket out_;
  std::optional<Socket> in_;

  Bytes slot_;
  std::deque<Bytes> outbox_;
  size_t written_ = 0;  // Bytes of the outbox's first message.

  Bytes inbox_;
  size_t read_ = 0;
  tutti::Message message_{};
};

class UnixTransport final : public tutti::Transport {
 public:
  explicit UnixTransport(int buffer_bytes) : buffer_bytes_(buffer_bytes) {}

  std::unique_ptr<tutti::TransportLink> connect(const tutti::LinkRequest& request) override {
    return std::make_unique<UnixLink>(request, buffer_bytes_);
  }

 private:
  int buffer_bytes_;
};

// A user sets this with tutti_config_set, or as TUTTI_UNIX_BUFFER.
constexpr std::array<std::string_view, 1> settings{"unix_buffer"};

std::unique_ptr<tutti::Transport> make(const tutti::ModuleContext& context) {
  const auto given = context.settings.find("unix_buffer");
  const int bytes = given == context.settings.end() ? 256 << 10 : std::atoi(given->second.c_str());
  if (bytes > 0) return std::make_unique<UnixTransport>(bytes);
  throw tutti::Failure(TUTTI_INVALID_ARGUMENT, "unix_buffer must be a number of bytes");
}

}  // namespace

const tutti::ModuleEntry tutti_module{.make = make, .settings = settings};
