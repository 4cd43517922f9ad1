#include "lib/bootstrap/host.hpp"

#include <ifaddrs.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <strings.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/utsname.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <map>

#include "lib/os/hash.hpp"

namespace tutti {
namespace {

bool is_link_local(const Address& address) {
  return address.family == Address::Family::ipv6 && address.host.starts_with("\xfe\x80");
}

// /sys is not asked, since it may show another network namespace.
bool is_bridge_or_dummy(const Descriptor& socket, std::string_view interface) {
  ethtool_drvinfo info{.cmd = ETHTOOL_GDRVINFO};
  ifreq request{};
  interface.copy(request.ifr_name, IFNAMSIZ - 1);
  request.ifr_data = reinterpret_cast<char*>(&info);
  if (ioctl(socket.get(), SIOCETHTOOL, &request) != 0) return false;
  const std::string_view driver = info.driver;
  return driver == "bridge" || driver == "dummy";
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
    interface->is_unlikely = (entry->ifa_flags & IFF_RUNNING) == 0;
  }
  const Descriptor probe([] { return socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0); });
  for (Interface& interface : interfaces) {
    interface.is_unlikely = interface.is_unlikely || is_bridge_or_dummy(probe, interface.name);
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
  for (const Interface& interface : host.interfaces) {
    for (const Address& address : interface.addresses) {
      if (!address.is_loopback()) key = mix(key, address.host);
    }
  }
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

// The interfaces take turns, so that one with many addresses does not crowd out the next.
std::vector<Address> Host::outside_addresses() const {
  std::multimap<std::pair<bool, int>, Address> ranked;
  for (const Interface& interface : interfaces) {
    for (int turn = 0; const Address& address : interface.addresses) {
      if (!address.is_loopback()) ranked.emplace(std::pair(interface.is_unlikely, turn++), address);
    }
  }
  std::vector<Address> addresses;
  for (const auto& [rank, address] : ranked) addresses.push_back(address);
  return addresses;
}

}  // namespace tutti
