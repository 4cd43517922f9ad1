// Addresses and non-blocking stream sockets: IPv4, IPv6, and Linux's abstract Unix names.
#pragma once

#include <sys/socket.h>
#include <sys/uio.h>

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "lib/os/descriptor.hpp"

namespace tutti {

struct Address {
  enum class Family : uint8_t { local, ipv4, ipv6 };

  Family family = Family::local;
  std::string host;  // An abstract name, or the 4 or 16 bytes of an IP address.
  uint16_t port = 0;

  // Empty for any other family. An IPv4 address mapped into IPv6 becomes IPv4.
  static std::optional<Address> from(const sockaddr* address);
  static std::optional<Address> parse_numeric(const std::string& host, uint16_t port);
  static Address loopback(uint16_t port);
  // Every IPv4 and IPv6 address of this host.
  static Address any(uint16_t port);

  [[nodiscard]] Address with_port(uint16_t other) const { return {family, host, other}; }
  [[nodiscard]] bool is_loopback() const;
  [[nodiscard]] std::string text() const;
  bool operator==(const Address&) const = default;
};

// These three return an empty descriptor and leave errno if they fail.
Descriptor listen_at(const Address& address);
Descriptor accept_from(const Descriptor& listener);
// The socket becomes writable when the attempt has ended, well or badly.
Descriptor start_connecting(const Address& address);

// The two ends of an IP socket. Empty for any other socket.
std::optional<Address> local_address(const Descriptor& socket);
std::optional<Address> remote_address(const Descriptor& socket);
inline bool is_tcp(const Descriptor& socket) { return local_address(socket).has_value(); }
// Whether a TCP socket's packets to `far_end` stay on this host.
bool stays_within_host(int socket, const Address& far_end);
// The same for a socket that is connected. One that has been reset counts as leaving the host.
bool stays_within_host(int socket);
// Such as "from 192.0.2.1:5000 to 192.0.2.2:40112", for the bytes that arrive on a TCP socket.
std::string describe_incoming(int socket);
// The next byte to be read, if one has come.
std::optional<std::byte> peek_byte(const Descriptor& socket);
// Within a host nothing is congested, and an algorithm that paces, such as BBR, only adds delay. So
// a connection from an address to itself gets Reno, which any process may choose.
void stop_pacing_within_host(int socket);
// The shortest round trip that the kernel has seen on a TCP connection, in seconds, or else 0.
double shortest_round_trip(const Descriptor& socket);
// The process at the far end of a Unix socket. Its id is only a hint: it is 0 across pid
// namespaces, and some sandboxes give the caller's own.
ucred credentials_of(int socket);

// Both return how many bytes moved, which may be 0, or nothing if the connection has ended. errno
// then says why, and is 0 after an orderly close. Neither raises SIGPIPE.
std::optional<size_t> write_some(int socket, std::span<const std::byte> first,
                                 std::span<const std::byte> second = {});
std::optional<size_t> read_some(int socket, std::span<std::byte> first,
                                std::span<std::byte> second = {});

}  // namespace tutti
