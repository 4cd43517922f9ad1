#include "lib/bootstrap/root_address.hpp"

#include <fmt/format.h>

namespace tutti {
namespace {

std::vector<uint16_t> ports_of(const Launch& launch) {
  std::vector<uint16_t> ports{launch.address->port};
  ports.insert(ports.end(), launch.spare_ports.begin(), launch.spare_ports.end());
  return ports;
}

}  // namespace

// A name, or an address that a gateway translates, may lead to any of this host's addresses. So may
// the address that other hosts were given, if rank 0's is loopback.
RootAddress listen_as_root(const Launch& launch) {
  std::optional<Address> literal = literal_address(launch.address->host);
  if (literal && literal->is_loopback() && launch.shows_other_hosts) literal.reset();
  const std::vector<uint16_t> ports = ports_of(launch);
  for (const uint16_t port : ports) {
    const Address any = Address::any(port);
    Descriptor listener = listen_at(literal.value_or(any).with_port(port));
    if (!listener && errno == EADDRNOTAVAIL) listener = listen_at(any);
    if (listener) return {.listener = std::move(listener)};
    if (errno != EADDRINUSE) throw system_failure(fmt::format("listen at port {}", port));
  }
  throw Failure(TUTTI_SYSTEM_ERROR,
                fmt::format("rank 0 cannot listen at port {}, which is busy: another job or "
                            "program holds it, or two processes claim rank 0",
                            fmt::join(ports, " or ")));
}

RootAddress route_to_root(const Launch& launch, Resolver& resolver) {
  RootAddress root{.is_superseded = [&resolver] { return resolver.found_more(); }};
  for (const uint16_t port : ports_of(launch)) {
    for (const Address& host : resolver.addresses()) {
      root.route.addresses.push_back(host.with_port(port));
    }
  }
  return root;
}

}  // namespace tutti
