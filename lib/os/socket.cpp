#include "lib/os/socket.hpp"

#include <arpa/inet.h>
#include <fmt/core.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/un.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

namespace tutti {
namespace {

using Family = Address::Family;

// An address in the kernel's form.
struct Native {
  Native() = default;
  explicit Native(const Address& address) {
    if (address.family == Family::local) {
      local.sun_family = AF_UNIX;
      const size_t copied = address.host.copy(local.sun_path + 1, sizeof local.sun_path - 1);
      length = offsetof(sockaddr_un, sun_path) + 1 + copied;
    } else if (address.family == Family::ipv4) {
      v4 = {AF_INET, htons(address.port)};
      address.host.copy(reinterpret_cast<char*>(&v4.sin_addr), sizeof v4.sin_addr);
      length = sizeof v4;
    } else {
      v6 = {AF_INET6, htons(address.port)};
      address.host.copy(reinterpret_cast<char*>(&v6.sin6_addr), sizeof v6.sin6_addr);
      length = sizeof v6;
    }
  }

  union {
    sockaddr_un local{};
    sockaddr_in v4;
    sockaddr_in6 v6;
    sockaddr any;
  };
  socklen_t length = sizeof local;
};

void set_option(const Descriptor& socket, int level, int option, int value) {
  setsockopt(socket.get(), level, option, &value, sizeof value);
}

// A firewall forgets an idle connection, and keepalives prevent that. They are not there to find a
// dead peer, which the control plane does, so as many may go unanswered as the kernel allows: an
// outage of two hours while the job is idle does no harm. A stopped peer's kernel answers for it.
void keep_alive(const Descriptor& socket) {
  constexpr int max_idle_seconds = 60;
  constexpr int max_probes = 127;
  int seconds = max_idle_seconds;
  socklen_t length = sizeof seconds;
  getsockopt(socket.get(), IPPROTO_TCP, TCP_KEEPIDLE, &seconds, &length);  // The system's time.
  seconds = std::clamp(seconds, 1, max_idle_seconds);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, seconds);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, seconds);
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, max_probes);
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
}

Descriptor open_socket(const Native& address) {
  const int family = address.any.sa_family;
  Descriptor result([&] { return socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  if (result && family != AF_UNIX) {
    // Accepted sockets inherit all these. Connecting ones need the first too, or the port that one
    // of them happened to use could not be listened at for a minute afterwards.
    set_option(result, SOL_SOCKET, SO_REUSEADDR, 1);
    set_option(result, IPPROTO_TCP, TCP_NODELAY, 1);
    keep_alive(result);
  }
  return result;
}

// `ask` is getsockname or getpeername.
std::optional<Address> end_of(int socket, int (*ask)(int, sockaddr*, socklen_t*)) {
  Native native;
  if (ask(socket, &native.any, &native.length) != 0) return std::nullopt;
  return Address::from(&native.any);
}

std::optional<size_t> bytes_moved(ssize_t result) {
  if (result >= 0) return result;
  if (errno == EAGAIN || errno == EINTR) return 0;
  return std::nullopt;
}

}  // namespace

std::optional<Address> Address::from(const sockaddr* address) {
  if (address->sa_family == AF_INET) {
    const auto* v4 = reinterpret_cast<const sockaddr_in*>(address);
    const auto* bytes = reinterpret_cast<const char*>(&v4->sin_addr);
    return Address{Family::ipv4, {bytes, 4}, ntohs(v4->sin_port)};
  }
  if (address->sa_family != AF_INET6) return std::nullopt;
  const auto* v6 = reinterpret_cast<const sockaddr_in6*>(address);
  const auto* bytes = reinterpret_cast<const char*>(&v6->sin6_addr);
  const uint16_t port = ntohs(v6->sin6_port);
  if (IN6_IS_ADDR_V4MAPPED(&v6->sin6_addr)) return Address{Family::ipv4, {bytes + 12, 4}, port};
  return Address{Family::ipv6, {bytes, 16}, port};
}

std::optional<Address> Address::parse_numeric(const std::string& host, uint16_t port) {
  std::array<char, 16> bytes{};
  if (inet_pton(AF_INET, host.c_str(), bytes.data()) == 1) {
    return Address{Family::ipv4, {bytes.data(), 4}, port};
  }
  if (inet_pton(AF_INET6, host.c_str(), bytes.data()) == 1) {
    return Address{Family::ipv6, {bytes.data(), 16}, port};
  }
  return std::nullopt;
}

Address Address::loopback(uint16_t port) { return {Family::ipv4, {127, 0, 0, 1}, port}; }

Address Address::any(uint16_t port) { return {Family::ipv6, std::string(16, 0), port}; }

bool Address::is_loopback() const {
  if (family == Family::ipv4) return host.starts_with(char{127});
  return family == Family::ipv6 && host == std::string(15, 0) + char{1};
}

std::string Address::text() const {
  if (family == Family::local) return "@" + host;
  const Native native(*this);
  std::array<char, INET6_ADDRSTRLEN> name{};
  if (family == Family::ipv4) {
    inet_ntop(AF_INET, &native.v4.sin_addr, name.data(), name.size());
    return fmt::format("{}:{}", name.data(), port);
  }
  inet_ntop(AF_INET6, &native.v6.sin6_addr, name.data(), name.size());
  return fmt::format("[{}]:{}", name.data(), port);
}

Descriptor listen_at(const Address& address) {
  const Native native(address);
  Descriptor listener = open_socket(native);
  // The kernel may lack IPv6, or a sandbox deny it.
  if (!listener && address == Address::any(address.port)) {
    return listen_at({Family::ipv4, std::string(4, 0), address.port});
  }
  if (!listener) return {};
  if (address.family == Family::ipv6) set_option(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (bind(listener.get(), &native.any, native.length) != 0) return {};
  if (listen(listener.get(), SOMAXCONN) != 0) return {};
  return listener;
}

Descriptor accept_from(const Descriptor& listener) {
  return Descriptor(
      [&] { return accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
}

Descriptor start_connecting(const Address& address) {
  const Native native(address);
  Descriptor result = open_socket(native);
  if (!result) return {};
  if (connect(result.get(), &native.any, native.length) != 0 && errno != EINPROGRESS) return {};
  return result;
}

std::optional<Address> local_address(const Descriptor& socket) {
  return end_of(socket.get(), getsockname);
}

std::optional<Address> remote_address(const Descriptor& socket) {
  return end_of(socket.get(), getpeername);
}

bool stays_within_host(int socket, const Address& far_end) {
  return far_end.is_loopback() ||
         end_of(socket, getsockname).value_or(Address()).host == far_end.host;
}

bool stays_within_host(int socket) {
  const std::optional<Address> far_end = end_of(socket, getpeername);
  return far_end && stays_within_host(socket, *far_end);
}

std::string describe_incoming(int socket) {
  const auto text = [&](auto ask) {
    const std::optional<Address> address = end_of(socket, ask);
    return address ? address->text() : "an unknown address";
  };
  return fmt::format("from {} to {}", text(getpeername), text(getsockname));
}

std::optional<std::byte> peek_byte(const Descriptor& socket) {
  std::byte next{};
  if (recv(socket.get(), &next, 1, MSG_PEEK) != 1) return std::nullopt;
  return next;
}

void stop_pacing_within_host(int socket) {
  if (!stays_within_host(socket)) return;
  constexpr std::string_view algorithm = "reno";
  setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, algorithm.data(), algorithm.size());
}

double shortest_round_trip(const Descriptor& socket) {
  tcp_info info{};
  socklen_t length = sizeof info;
  getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &length);
  return info.tcpi_min_rtt == UINT32_MAX ? 0 : info.tcpi_min_rtt * 1e-6;
}

ucred credentials_of(int socket) {
  ucred credentials{0, static_cast<uid_t>(-1), static_cast<gid_t>(-1)};
  socklen_t length = sizeof credentials;
  getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials, &length);
  return credentials;
}

std::optional<size_t> write_some(int socket, std::span<const std::byte> first,
                                 std::span<const std::byte> second) {
  if (second.empty()) return bytes_moved(send(socket, first.data(), first.size(), MSG_NOSIGNAL));
  std::array<iovec, 2> parts{{{const_cast<std::byte*>(first.data()), first.size()},
                              {const_cast<std::byte*>(second.data()), second.size()}}};
  const msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  return bytes_moved(sendmsg(socket, &message, MSG_NOSIGNAL));
}

std::optional<size_t> read_some(int socket, std::span<std::byte> first,
                                std::span<std::byte> second) {
  std::array<iovec, 2> parts{{{first.data(), first.size()}, {second.data(), second.size()}}};
  msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  const ssize_t result =
      second.empty() ? recv(socket, first.data(), first.size(), 0) : recvmsg(socket, &message, 0);
  if (result != 0) return bytes_moved(result);
  errno = 0;
  return std::nullopt;
}

}  // namespace tutti
