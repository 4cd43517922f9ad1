// Finds the address and the port at which rank 0 will listen.
#pragma once

#include <string>

#include "tools/run/system.hpp"

namespace tutti::run {

// A socket that is bound with SO_REUSEADDR and does not listen. The kernel hands its port to nobody
// who asks for a free one, while rank 0 can bind it by number.
struct Reservation {
  Descriptor socket;
  int port = 0;
};
Reservation reserve_port();

// The address at which ssh reached this process's host; empty without ssh, or over loopback.
std::string address_seen_by_ssh();

// This host's address on the route to the first of `hosts` (one on each line) that has one, other
// than loopback; empty if none has. No packet is sent to them.
std::string address_towards(const std::string& hosts);

}  // namespace tutti::run
