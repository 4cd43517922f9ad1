// Rank 0's address and port.
#include "tools/run/address.hpp"

#include <netdb.h>
#include <netinet/in.h>

#include <array>
#include <memory>
#include <sstream>

namespace tutti::run {
namespace {

// A link-local address, which carries a % and an interface, means nothing on another host either.
bool is_private_to_host(const std::string& address) {
  return address.starts_with("127.") || address.starts_with("::ffff:127.") || address == "::1" ||
         address.find('%') != std::string::npos;
}

// The numeric address and the port to which a socket is bound.
std::pair<std::string, int> own_end(const Descriptor& socket) {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  check(getsockname(socket.get(), address, &size), "getsockname");
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  return {host.data(), std::stoi(port.data())};
}

}  // namespace

Reservation reserve_port() {
  constexpr std::string_view failure = "cannot reserve a port for rank 0";
  constexpr int on = 1, off = 0;
  // The wildcard of both families, where there is IPv6, keeps the port free on every address.
  sockaddr_storage wildcard{.ss_family = AF_INET6};
  Descriptor holder(socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (holder) {
    check(setsockopt(holder.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off), failure);
  } else {
    wildcard.ss_family = AF_INET;
    holder = Descriptor(check(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), failure));
  }
  // SO_REUSEADDR comes second, because with it the kernel may pick a port that is reserved already.
  check(bind(holder.get(), reinterpret_cast<sockaddr*>(&wildcard), sizeof wildcard), failure);
  check(setsockopt(holder.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on), failure);
  const int port = own_end(holder).second;
  return {std::move(holder), port};
}

std::string address_seen_by_ssh() {
  const char* connection = std::getenv("SSH_CONNECTION");
  std::string client, client_port, server;
  std::istringstream(connection != nullptr ? connection : "") >> client >> client_port >> server;
  return is_private_to_host(server) ? "" : server;
}

std::string address_towards(const std::string& hosts) {
  std::istringstream lines(hosts);
  for (std::string host; std::getline(lines, host);) {
    const addrinfo hints{.ai_socktype = SOCK_DGRAM};
    addrinfo* found = nullptr;
    if (getaddrinfo(host.c_str(), "22", &hints, &found) != 0) continue;
    const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
    for (; found != nullptr; found = found->ai_next) {
      // Connecting a datagram socket only looks up the route.
      const Descriptor probe(socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
      if (!probe || connect(probe.get(), found->ai_addr, found->ai_addrlen) < 0) continue;
      std::string own = own_end(probe).first;
      if (!is_private_to_host(own)) return own;
    }
  }
  return "";
}

}  // namespace tutti::run
