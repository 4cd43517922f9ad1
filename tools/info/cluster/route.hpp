// The interface by which a connection's packets leave this host.
#pragma once

#include <tutti/transport.hpp>

#include "lib/os/socket.hpp"

namespace tutti::info::cluster {

// Asks the kernel's routing tables, since a packet need not leave by the interface that has its
// source address. Empty if the kernel does not tell.
std::optional<NetworkPort> find_route(const Address& from, const Address& to);

}  // namespace tutti::info::cluster
