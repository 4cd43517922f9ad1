#include "lib/bootstrap/root_address.hpp"

#include <fmt/format.h>
#include <netdb.h>

#include "lib/bootstrap/background_call.hpp"

namespace tutti {
namespace {

constexpr double lookup_pause_seconds = 0.5;

std::optional<Address> literal(const HostAndPort& address) {
  if (address.host == "localhost") return Address::loopback(address.port);
  return Address::parse_numeric(address.host, address.port);
}

struct Lookup {
  std::vector<Address> addresses;
  int error = 0;
};

Lookup look_up_host(const HostAndPort& name) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  Lookup lookup{.error = getaddrinfo(name.host.c_str(), nullptr, &hints, &list)};
  if (lookup.error != 0) return lookup;
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(list, freeaddrinfo);
  for (const addrinfo* entry = list; entry != nullptr; entry = entry->ai_next) {
    if (const auto address = Address::from(entry->ai_addr)) {
      lookup.addresses.push_back(address->with_port(name.port));
    }
  }
  return lookup;
}

// A name, or an address that a gateway translates, may lead to any of this host's addresses.
Descriptor listen_for_ranks(const HostAndPort& address, std::span<const uint16_t> ports) {
  for (const uint16_t port : ports) {
    const Address any = Address::any(port);
    Descriptor listener = listen_at(literal(address).value_or(any).with_port(port));
    if (!listener && errno == EADDRNOTAVAIL) listener = listen_at(any);
    if (listener) return listener;
    if (errno != EADDRINUSE) throw system_failure(fmt::format("listen at port {}", port));
  }
  throw Failure(TUTTI_SYSTEM_ERROR,
                fmt::format("rank 0 cannot listen at port {}, which is busy: another job or "
                            "program holds it, or two processes claim rank 0",
                            fmt::join(ports, " or ")));
}

}  // namespace

// This keeps trying, since a cluster may register rank 0's name only when rank 0 has started.
std::vector<Address> resolve(const HostAndPort& address, const Host& host, InitDeadline& deadline) {
  if (const auto numeric = literal(address)) return {*numeric};
  if (host.is_named(address.host)) return {Address::loopback(address.port)};
  for (const char* problem = "the name service does not answer";;) {
    const std::string awaited = fmt::format("rank 0, whose host name \"{}\" cannot be resolved: {}",
                                            printable(address.host), problem);
    if (deadline.expired()) throw deadline.timeout(awaited);
    const Lookup lookup =
        call_in_background([address] { return look_up_host(address); }, awaited, deadline);
    if (!lookup.addresses.empty()) return lookup.addresses;
    problem = gai_strerror(lookup.error);
    for (const double until = deadline.waited() + lookup_pause_seconds; deadline.waited() < until;)
      deadline.pause();
  }
}

RootAddress root_address_at(const HostAndPort& address, std::span<const uint16_t> spare_ports,
                            int rank, const Host& host, InitDeadline& deadline) {
  std::vector<uint16_t> ports{address.port};
  ports.insert(ports.end(), spare_ports.begin(), spare_ports.end());
  if (rank == 0) return {.listener = listen_for_ranks(address, ports)};
  const std::vector<Address> hosts = resolve(address, host, deadline);
  RootAddress root;
  for (const uint16_t port : ports) {
    for (const Address& one : hosts) root.route.addresses.push_back(one.with_port(port));
  }
  return root;
}

}  // namespace tutti
