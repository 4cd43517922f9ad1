// Where a bootstrap takes place: rank 0's listener, and the other ranks' route to it.
#pragma once

#include "lib/bootstrap/launchers/launch.hpp"
#include "lib/bootstrap/resolver.hpp"
#include "lib/control/dial.hpp"

namespace tutti {

struct RootAddress {
  std::string secret;
  Descriptor listener;  // On rank 0.
  Route route;          // On the other ranks.
  // Rank 0 listened before anyone knew the route, so a refused connection means that it has gone.
  bool was_listening = false;
  // Set if the route may be out of date: whether the store or the name service has a newer one.
  std::function<bool()> is_superseded;
  // On rank 0: a unique id's server runs for as long as this connection lasts.
  std::optional<Dial> to_id_server;
};

// These two are for a job that meets at the launch's address.
RootAddress listen_as_root(const Launch& launch);
RootAddress route_to_root(const Launch& launch, Resolver& resolver);

}  // namespace tutti
