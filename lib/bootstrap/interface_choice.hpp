// The setting `interface`, which takes the forms of NCCL_SOCKET_IFNAME, and also globs and subnets.
#pragma once

#include "lib/bootstrap/host.hpp"

namespace tutti {

struct InterfaceChoice {
  // In the order of the items, and each with only the addresses that may be used.
  std::vector<Interface> interfaces;
  // False if the items only exclude. Nobody has then said that the rest all work, or are as fast.
  bool shares_load = false;
};

// Empty if there are no items. Throws if they leave no interface.
InterfaceChoice choose_interfaces(const Host& host, std::span<const std::string> items);

}  // namespace tutti
