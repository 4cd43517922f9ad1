#include "lib/bootstrap/host.hpp"

#include <fmt/format.h>
#include <fnmatch.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <strings.h>
#include <sys/stat.h>
#include <sys/utsname.h>

#include <algorithm>
#include <cerrno>
#include <fstream>

#include "lib/os/hash.hpp"
#include "lib/os/log.hpp"

namespace tutti {
namespace {

bool is_link_local(const Address& address) {
  return address.family == Address::Family::ipv6 && address.host.starts_with("\xfe\x80");
}

// A sandbox may deny the list. A rank then offers just the address by which it reached rank 0.
std::vector<Interface> list_interfaces() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) {
    throw_if_shortage("list the network interfaces");
    return {};
  }
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(list, freeifaddrs);
  std::vector<Interface> interfaces;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & IFF_UP) == 0) continue;
    const std::optional<Address> address = Address::from(entry->ifa_addr);
    if (!address || is_link_local(*address)) continue;
    auto interface = std::ranges::find(interfaces, entry->ifa_name, &Interface::name);
    if (interface == interfaces.end()) interface = interfaces.insert(interface, {entry->ifa_name});
    interface->addresses.push_back(*address);
  }
  return interfaces;
}

uint64_t machine_of(const Host& host) {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return mix(0, boot.empty() ? host.name : boot);
}

// The addresses tell apart virtual machines that were cloned from one running kernel.
uint64_t key_of(const Host& host) {
  struct stat network {};
  stat("/proc/thread-self/ns/net", &network);
  uint64_t key = mix(network.st_ino, host.machine);
  for (const Address& address : host.outside_addresses()) key = mix(key, address.host);
  return key;
}

}  // namespace

Host Host::survey() {
  utsname system{};
  uname(&system);
  Host host{.name = system.nodename, .interfaces = list_interfaces()};
  host.machine = machine_of(host);
  host.key = key_of(host);
  return host;
}

bool Host::is_named(std::string_view other) const {
  const size_t common = std::min(name.size(), other.size());
  const std::string_view rest = (other.size() > common ? other : name).substr(common);
  return strncasecmp(name.data(), other.data(), common) == 0 && (rest.empty() || rest[0] == '.');
}

bool Host::has(const Address& address) const {
  return address.is_loopback() || std::ranges::count(outside_addresses(), address.with_port(0)) > 0;
}

std::vector<Address> Host::outside_addresses() const {
  std::vector<Address> addresses;
  for (const Interface& interface : interfaces) {
    std::ranges::remove_copy_if(interface.addresses, std::back_inserter(addresses),
                                &Address::is_loopback);
  }
  return addresses;
}

std::vector<Interface> Host::matching(std::span<const std::string> globs) const {
  std::vector<Interface> chosen;
  for (const std::string& glob : globs) {
    for (const Interface& interface : interfaces) {
      if (fnmatch(glob.c_str(), interface.name.c_str(), FNM_CASEFOLD) == 0 &&
          std::ranges::count(chosen, interface.name, &Interface::name) == 0) {
        chosen.push_back(interface);
      }
    }
  }
  if (!chosen.empty()) return chosen;
  std::vector<std::string_view> names(interfaces.size());
  std::ranges::transform(interfaces, names.begin(), &Interface::name);
  refuse(
      "the setting interface is \"{}\", but the interfaces of host {} that have an address are {}",
      fmt::join(globs, ","), name, fmt::join(names, ", "));
}

}  // namespace tutti
