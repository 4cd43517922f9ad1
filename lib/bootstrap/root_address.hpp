// Where a meeting takes place: rank 0's listener, and the others' way to it.
#pragma once

#include <string>

#include "lib/bootstrap/host.hpp"
#include "lib/bootstrap/init_deadline.hpp"
#include "lib/control/dial.hpp"

namespace tutti {

struct RootAddress {
  std::string secret;
  Descriptor listener;  // Rank 0's.
  Route route;          // The others'.
  // Rank 0 listened before anyone knew the route, so a refused connection means that it has gone.
  bool opened_first = false;
  // For a route that may be an earlier init's: whether rank 0 has announced another by now.
  std::function<bool()> superseded;
};

// The venue of `rank` in a job that was given rank 0's address.
RootAddress root_address_at(const HostAndPort& address, std::span<const uint16_t> spare_ports,
                            int rank, const Host& host, InitDeadline& deadline);

// Never looks up this host's own name, which may map to nothing or to an address that it lacks.
std::vector<Address> resolve(const HostAndPort& address, const Host& host, InitDeadline& deadline);

}  // namespace tutti
