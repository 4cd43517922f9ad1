// This host as the network sees it: its name, its addresses, and what tells it from other hosts.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "lib/os/socket.hpp"

namespace tutti {

// Some hosts have hundreds of addresses, and a peer may have to try each that it is told.
inline constexpr size_t max_addresses = 16;

// A network interface that is up, with its addresses other than link-local ones.
struct Interface {
  std::string name;
  std::vector<Address> addresses;
  // It has no carrier, or is a bridge or a dummy device, so it probably leads to no other host.
  bool is_unlikely = false;
};

struct Host {
  static Host survey();

  // Whether `other` is this host's name, with or without a domain.
  [[nodiscard]] bool is_named(std::string_view other) const;
  [[nodiscard]] bool has(const Address& address) const;
  // The addresses that other hosts may be able to reach, the likeliest first.
  [[nodiscard]] std::vector<Address> outside_addresses() const;

  std::string name;
  uint64_t machine = 0;  // Equal for processes that share a kernel, as containers do.
  uint64_t key = 0;      // Equal for processes that share a kernel and a network namespace.
  std::vector<Interface> interfaces;
};

}  // namespace tutti
