// Where a bootstrap takes place: rank 0's listener, and the other ranks' route to it.
#pragma once

#include "lib/bootstrap/host.hpp"
#include "lib/bootstrap/init_deadline.hpp"
#include "lib/control/dial.hpp"

namespace tutti {

struct RootAddress {
  std::string secret;
  Descriptor listener;  // On rank 0.
  Route route;          // On the other ranks.
  // Rank 0 listened before anyone knew the route, so a refused connection means that it has gone.
  bool was_listening = false;
  // Set if the route may be an earlier init's: whether rank 0 has published a newer one by now.
  std::function<bool()> is_superseded;
};

// For a job that was given rank 0's host and port.
RootAddress root_address_at(const HostAndPort& address, std::span<const uint16_t> spare_ports,
                            int rank, const Host& host, InitDeadline& deadline);

// Never looks up this host's own name, which may map to nothing or to an address that it lacks.
std::vector<Address> resolve(const HostAndPort& address, const Host& host, InitDeadline& deadline);

}  // namespace tutti
