// A ticket is a RootAddress as one string: "tutti1,SECRET,HOST,ADDRESS,ADDRESS,...". Its listener
// is open from the start, and waits in the process that made it for rank 0's init.
#pragma once

#include "lib/bootstrap/root_address.hpp"

namespace tutti {

struct Ticket {
  std::string text;
  RootAddress root;  // With the listener.
};

std::string write_ticket(const std::string& secret, uint64_t host,
                         std::span<const Address> addresses);
RootAddress read_ticket(const std::string& ticket, const Host& host);
// Turns any text into one that can be a ticket's secret.
std::string digest_of(std::string_view secret);

// A ticket, with a request round it, must fit in the 1024 bytes of a line of PMI.
inline constexpr size_t max_ticket_bytes = 824;

// With `one_host`, it listens on loopback alone. `capacity` counts the text's final zero.
Ticket open_ticket(const Settings& settings, const Host& host, bool one_host,
                   size_t capacity = max_ticket_bytes);
// Keeps the listener until rank 0 calls `root_address_of`.
std::string keep_ticket(Ticket ticket);
RootAddress root_address_of(const std::string& ticket, int rank, const Host& host);

}  // namespace tutti
