// Finds the addresses of the hosts on which rank 0 may be, and keeps looking while init waits. A
// cluster may register a name only when its host has started, or still give the address of the
// container that had the name before.
#pragma once

#include "lib/bootstrap/background_call.hpp"
#include "lib/bootstrap/host.hpp"

namespace tutti {

// The address of a host that needs no lookup: a numeric one, or localhost.
std::optional<Address> literal_address(const std::string& host);

class Resolver {
 public:
  Resolver(std::vector<std::string> names, const Host& host, InitDeadline& deadline);

  // Waits until there is an address. The newest come first, and all have port 0.
  const std::vector<Address>& addresses();
  // Whether a lookup has found another address since the last call. It never waits.
  bool found_more();

 private:
  struct Lookup {
    std::vector<Address> addresses;
    const char* problem = "the name service does not answer";
  };
  static Lookup look_up(const std::vector<std::string>& names);

  const Host& host_;
  InitDeadline& deadline_;
  std::vector<std::string> names_;
  std::vector<std::string> own_names_;
  Lookup found_;
  std::optional<BackgroundCall<Lookup>> lookup_;
  double due_ = 0;
};

// The addresses that a host has now.
std::vector<Address> resolve(const HostAndPort& address, const Host& host, InitDeadline& deadline);

}  // namespace tutti
