#include "lib/bootstrap/resolver.hpp"

#include <fmt/format.h>
#include <netdb.h>

namespace tutti {
namespace {

constexpr double shortest_lookup_pause_seconds = 0.5;
// This host's own name leads to loopback, since it may map to nothing or to an address that the
// host lacks. Another host may have the name too, so it is looked up if init still waits by then.
constexpr double own_name_seconds = 2;

}  // namespace

std::optional<Address> literal_address(const std::string& host) {
  if (host == "localhost" || host == "localhost.localdomain") return Address::loopback(0);
  return Address::parse_numeric(host, 0);
}

Resolver::Resolver(std::vector<std::string> names, const Host& host, InitDeadline& deadline)
    : host_(host), deadline_(deadline) {
  for (std::string& name : names) {
    if (const std::optional<Address> address = literal_address(name)) {
      found_.addresses.push_back(*address);
    } else {
      (host.is_named(name) ? own_names_ : names_).push_back(std::move(name));
    }
  }
  if (!own_names_.empty()) found_.addresses.push_back(Address::loopback(0));
}

const std::vector<Address>& Resolver::addresses() {
  while (found_.addresses.empty() && !found_more()) {
    deadline_.retry(fmt::format("rank 0, whose host name \"{}\" cannot be resolved: {}",
                                printable(names_.front()), found_.problem));
  }
  return found_.addresses;
}

bool Resolver::found_more() {
  const double waited = deadline_.waited();
  if (!lookup_ && waited >= due_) {
    // A list of several hosts names this one as one of them, and so is not in doubt about it.
    const bool doubts_own_name = names_.empty() && waited >= own_name_seconds;
    const std::vector<std::string>& names = doubts_own_name ? own_names_ : names_;
    if (!names.empty()) lookup_.emplace("tutti-init", [names] { return look_up(names); });
  }
  if (!lookup_ || !lookup_->ends_within(0)) return false;
  Lookup lookup = lookup_->take();
  lookup_.reset();
  due_ = waited + std::max(shortest_lookup_pause_seconds, waited / 8);
  std::erase_if(lookup.addresses, [&](const Address& address) {
    return std::ranges::count(found_.addresses, address) > 0 ||
           (!own_names_.empty() && host_.has(address));
  });
  found_.problem = lookup.problem;
  found_.addresses.insert(found_.addresses.begin(), lookup.addresses.begin(),
                          lookup.addresses.end());
  return !lookup.addresses.empty();
}

Resolver::Lookup Resolver::look_up(const std::vector<std::string>& names) {
  Lookup lookup;
  for (const std::string& name : names) {
    const addrinfo hints{.ai_socktype = SOCK_STREAM};
    addrinfo* list = nullptr;
    if (const int error = getaddrinfo(name.c_str(), nullptr, &hints, &list); error != 0) {
      lookup.problem = gai_strerror(error);
      continue;
    }
    const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(list, freeaddrinfo);
    for (const addrinfo* entry = list; entry != nullptr; entry = entry->ai_next) {
      if (const auto address = Address::from(entry->ai_addr)) lookup.addresses.push_back(*address);
    }
  }
  return lookup;
}

std::vector<Address> resolve(const HostAndPort& address, const Host& host, InitDeadline& deadline) {
  std::vector<Address> addresses = Resolver({address.host}, host, deadline).addresses();
  for (Address& one : addresses) one.port = address.port;
  return addresses;
}

}  // namespace tutti
