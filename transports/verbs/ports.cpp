#include "transports/verbs/ports.hpp"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <fnmatch.h>
#include <linux/netlink.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <sstream>
#include <tuple>

namespace tutti::verbs {
namespace {

// How far a packet from a GID can travel, best first.
enum class Reach : uint8_t { ipv4, ipv6, link_local, roce_v1 };

bool is_empty(const Gid& gid) { return gid.bytes == Gid().bytes; }

bool is_ipv4(const Gid& gid) {
  constexpr std::array<uint8_t, 12> prefix{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
  return std::equal(prefix.begin(), prefix.end(), gid.bytes.begin());
}

Reach reach_of(const Gid& gid) {
  const auto& bytes = gid.bytes;
  if (gid.type == Gid::Type::roce_v1) return Reach::roce_v1;
  if (is_ipv4(gid)) return bytes[12] == 169 && bytes[13] == 254 ? Reach::link_local : Reach::ipv4;
  return bytes[0] == 0xfe && (bytes[1] & 0xc0) == 0x80 ? Reach::link_local : Reach::ipv6;
}

// An interface has a GID for each IP address, and a link-local one from its MAC address (EUI-64).
std::vector<uint8_t> gid_bytes_of(const std::vector<uint8_t>& address) {
  const auto& a = address;
  if (a.size() == 4) return {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, a[0], a[1], a[2], a[3]};
  if (a.size() != 6) return address;
  return {0xfe, 0x80, 0,    0,    0,    0,    0,   0, uint8_t(a[0] ^ 2),
          a[1], a[2], 0xff, 0xfe, a[3], a[4], a[5]};
}

int common_prefix_bits(const Gid& one, const Gid& other) {
  const auto [mine, theirs] = std::ranges::mismatch(one.bytes, other.bytes);
  const int whole = 8 * static_cast<int>(mine - one.bytes.begin());
  return mine == one.bytes.end() ? whole : whole + std::countl_zero<uint8_t>(*mine ^ *theirs);
}

bool is_named(const Port& port, const std::string& name) {
  return fnmatch(name.c_str(), port.device.c_str(), FNM_CASEFOLD) == 0 ||
         fnmatch(name.c_str(), port.name().c_str(), FNM_CASEFOLD) == 0;
}

// A pattern is a filter, so unlike a name it may match nothing.
bool is_pattern(const std::string& name) { return name.find_first_of("*?[") != name.npos; }

bool is_used(const Port& port) { return port.unused.empty(); }

// Leaves only those of the used ports that do best by a measure.
void keep_best(std::span<Port> ports, const char* otherwise, const auto& measure) {
  double best = 0;
  for (const Port& port : ports) {
    if (is_used(port)) best = std::max<double>(best, measure(port));
  }
  for (Port& port : ports) {
    if (is_used(port) && measure(port) < best) port.unused = otherwise;
  }
}

bool names_its_ports(const VerbsSettings& settings) {
  return !settings.devices.empty() && !settings.excludes_devices;
}

// Empty if the port can be used.
std::string obstacle_to(const Port& port, const VerbsSettings& settings) {
  const bool is_listed = std::ranges::any_of(
      settings.devices, [&](const std::string& name) { return is_named(port, name); });
  if (is_listed != names_its_ports(settings)) return "verbs_devices leaves it out";
  if (port.is_for_management && !is_listed) return "it only manages switches";
  if (usable_gids(port, settings).empty()) {
    return settings.gid ? fmt::format("it has no GID {} (verbs_gid)", *settings.gid)
                        : "it has no GID, so its interface has no address";
  }
  if (choose_pkey(port, settings)) return {};
  return settings.pkey_index || settings.partition ? "it lacks the partition key in verbs_pkey"
                                                   : "it is in no partition";
}

std::string list_reasons(std::span<const Port> ports) {
  std::vector<std::string> reasons;
  for (const Port& port : ports) {
    reasons.push_back(port.name() + ": " + (is_used(port) ? "usable" : port.unused));
  }
  return ports.empty() ? "this host has no RDMA device"
                       : fmt::format("{}", fmt::join(reasons, "; "));
}

std::string use_of(const Gid& gid, const Port& port, const VerbsSettings& settings) {
  const std::vector<Gid> usable = usable_gids(port, settings);
  const bool is_first = !usable.empty() && usable.front().index == gid.index;
  if (is_first && gid.is_foreign) return "a last resort, since it is another network namespace's";
  if (is_first) return "preferred";
  if (settings.gid) return "not used, since verbs_gid names another";
  if (std::ranges::count(usable, gid.index, &Gid::index) == 0) {
    return gid.is_foreign ? "not used, since it is another network namespace's"
                          : "not used, since better ones exist";
  }
  const Reach reach = reach_of(gid);
  if (port.ethernet && reach >= Reach::link_local) return "a last resort, since it is not routable";
  return "used if it suits a peer better";
}

}  // namespace

// The library has checked these values.
VerbsSettings VerbsSettings::from(const ModuleContext& context) {
  VerbsSettings settings;
  for (const auto& [key, value] : context.settings) {
    if (key == "verbs_gid") settings.gid = std::stoi(value);
    if (key == "verbs_mtu") settings.mtu = std::stoi(value);
    if (key == "verbs_traffic_class") settings.traffic_class = std::stoi(value);
    if (key == "verbs_service_level") settings.service_level = std::stoi(value);
    if (key == "verbs_timeout") settings.timeout = std::stoi(value);
    if (key == "verbs_retries") settings.retries = std::stoi(value);
    if (key == "verbs_connect_retries") settings.connect_retries = std::stoi(value);
    if (key == "verbs_pin" && value != "auto") settings.pin = value == "1";
    if (key == "verbs_pkey" && value.starts_with("0x")) {
      settings.partition = std::stoi(value, nullptr, 16) & ~full_member;
    } else if (key == "verbs_pkey") {
      settings.pkey_index = std::stoi(value);
    }
    if (key != "verbs_devices") continue;
    // NCCL's `=` asks for whole names, which these always are.
    settings.excludes_devices = value.starts_with('^');
    std::istringstream names(value.substr(std::min(value.find_first_not_of("^= "), value.size())));
    for (std::string name; std::getline(names, name, ',');) settings.devices.push_back(name);
  }
  return settings;
}

bool is_for_management(std::string_view attributes, std::string_view vpd) {
  // RDMA_NLDEV_ATTR_DEV_TYPE and RDMA_DEVICE_TYPE_SMI, which older kernel headers lack.
  constexpr uint16_t device_type = 99;
  constexpr char smi = 1;
  for (nlattr attribute{}; attributes.size() > sizeof attribute;) {
    std::memcpy(&attribute, attributes.data(), sizeof attribute);
    if (attribute.nla_len < sizeof attribute) break;
    if (attribute.nla_type == device_type && attributes[sizeof attribute] == smi) return true;
    attributes.remove_prefix(std::min<size_t>(NLA_ALIGN(attribute.nla_len), attributes.size()));
  }
  return vpd.find("SW_MNG") != std::string_view::npos;
}

void choose_ports(std::span<Port> ports, const VerbsSettings& settings) {
  for (Port& port : ports) {
    if (is_used(port)) port.unused = obstacle_to(port, settings);
  }
  if (names_its_ports(settings)) return;
  const auto best_gid = [&](const Port& port) { return usable_gids(port, settings).front(); };
  keep_best(ports, "another port has a GID of this network namespace",
            [&](const Port& port) { return !best_gid(port).is_foreign; });
  keep_best(ports, "another port has a routable GID", [&](const Port& port) {
    return !port.ethernet || reach_of(best_gid(port)) < Reach::link_local;
  });
  // Speed comes before the fabric. That also passes over an HGX board's slow ports to its
  // NVSwitches, for a user who may not read the VPD.
  keep_best(ports, "another port is faster", [](const Port& port) { return port.gigabits; });
  // The fabric comes before nearness, so that the ranks of a host all choose the same one.
  keep_best(ports, "InfiniBand is preferred", [](const Port& port) { return !port.ethernet; });
  keep_best(ports, "another port is nearer", [](const Port& port) { return port.near; });
}

std::vector<Port> chosen_ports(std::span<const Port> ports, const VerbsSettings& settings) {
  std::vector<Port> chosen;
  for (const std::string& name : settings.devices) {
    if (settings.excludes_devices) break;
    const auto is_it = [&](const Port& port) { return is_used(port) && is_named(port, name); };
    if (!is_pattern(name) && std::ranges::none_of(ports, is_it)) {
      throw Failure(TUTTI_INVALID_ARGUMENT,
                    fmt::format("verbs_devices names \"{}\", which is no usable port; {}", name,
                                list_reasons(ports)));
    }
    // The order of the setting counts, since a rank's n-th port is joined to its peer's n-th.
    std::ranges::copy_if(ports, std::back_inserter(chosen), [&](const Port& port) {
      return is_it(port) && std::ranges::count(chosen, port.name(), &Port::name) == 0;
    });
  }
  if (!names_its_ports(settings)) std::ranges::copy_if(ports, std::back_inserter(chosen), is_used);
  if (chosen.empty()) {
    const bool mistaken =
        (settings.gid || settings.pkey_index || settings.partition) && !ports.empty();
    throw Failure(mistaken ? TUTTI_INVALID_ARGUMENT : TUTTI_UNSUPPORTED, list_reasons(ports));
  }
  return chosen;
}

std::vector<std::vector<Port>> port_groups(std::span<const Port> chosen) {
  std::vector<std::vector<Port>> groups((chosen.size() + max_rails - 1) / max_rails);
  for (size_t index = 0; index < chosen.size(); ++index) {
    groups[index * groups.size() / chosen.size()].push_back(chosen[index]);
  }
  return groups;
}

// As in UCX: the first key with full membership, or else the first. RoCE has only the default key.
std::optional<PartitionKey> choose_pkey(const Port& port, const VerbsSettings& settings) {
  if (port.ethernet) return PartitionKey{0, 0xffff};
  std::optional<PartitionKey> limited;
  for (int index = 0; index < std::ssize(port.pkeys); ++index) {
    const PartitionKey key{static_cast<uint16_t>(index), port.pkeys[index]};
    const int partition = key.value & ~full_member;
    if (partition == 0 || partition != settings.partition.value_or(partition) ||
        index != settings.pkey_index.value_or(index)) {
      continue;
    }
    if ((key.value & full_member) != 0) return key;
    if (!limited) limited = key;
  }
  return limited;
}

// Namespaces reuse each other's indexes, so the address must match too.
bool is_foreign(const Gid& gid, unsigned interface, std::span<const InterfaceAddress> addresses) {
  return gid.type != Gid::Type::infiniband &&
         std::ranges::none_of(addresses, [&](const InterfaceAddress& address) {
           return address.interface == interface &&
                  std::ranges::equal(gid_bytes_of(address.bytes), gid.bytes);
         });
}

uint16_t flid_of(const Gid& gid) {
  constexpr std::array<uint8_t, 4> site_local{0xfe, 0xc0, 0, 0};
  const bool has_one = gid.type == Gid::Type::infiniband &&
                       std::equal(site_local.begin(), site_local.end(), gid.bytes.begin());
  return has_one ? gid.bytes[4] << 8 | gid.bytes[5] : 0;
}

std::vector<Gid> usable_gids(const Port& port, const VerbsSettings& settings) {
  std::vector<Gid> gids = port.gids;
  std::erase_if(gids, [&](const Gid& gid) {
    return is_empty(gid) || gid.index != settings.gid.value_or(gid.index);
  });
  // A container that has a device but none of its interfaces can only use the host's GIDs.
  if (!std::ranges::all_of(gids, &Gid::is_foreign)) {
    std::erase_if(gids, [](const Gid& gid) { return gid.is_foreign; });
  }
  std::ranges::stable_sort(
      gids, {}, [](const Gid& gid) { return std::pair(flid_of(gid) == 0, reach_of(gid)); });
  gids.resize(std::min(gids.size(), port.ethernet ? max_gids : 1));
  return gids;
}

std::optional<std::pair<Gid, Gid>> match_gids(std::span<const Gid> mine,
                                              std::span<const Gid> theirs) {
  // The longest common prefix finds the subnet that both are in. Nothing here depends on which end
  // is which.
  const auto cost = [](const Gid& one, const Gid& other) {
    return std::tuple(std::max(reach_of(one), reach_of(other)), -common_prefix_bits(one, other),
                      std::min(one.bytes, other.bytes), std::max(one.bytes, other.bytes));
  };
  std::optional<std::pair<Gid, Gid>> best;
  for (const Gid& one : mine) {
    for (const Gid& other : theirs) {
      if (one.type != other.type || is_ipv4(one) != is_ipv4(other)) continue;
      if (!best || cost(one, other) < cost(best->first, best->second)) best = {one, other};
    }
  }
  return best;
}

std::string describe(const Gid& gid) {
  std::array<char, INET6_ADDRSTRLEN> address{};
  inet_ntop(is_ipv4(gid) ? AF_INET : AF_INET6, &gid.bytes[is_ipv4(gid) ? 12 : 0], address.data(),
            address.size());
  const char* type = gid.type == Gid::Type::infiniband ? "InfiniBand"
                     : gid.type == Gid::Type::roce_v1  ? "RoCE v1"
                                                       : "RoCE v2";
  return fmt::format("GID {} ({}, {})", gid.index, type, address.data());
}

std::vector<std::string> describe(std::span<const Port> ports, const VerbsSettings& settings) {
  std::vector<std::string> lines;
  for (const Port& port : ports) {
    const std::string facts = fmt::format(
        " ({}, {} Gb/s, MTU {})", port.ethernet ? "RoCE" : "InfiniBand", port.gigabits, port.mtu);
    lines.push_back(port.name() + (port.mtu > 0 ? facts : "") + ": " +
                    (is_used(port) ? "used" : "not used: " + port.unused));
    if (const auto key = choose_pkey(port, settings); key && is_used(port) && !port.ethernet) {
      lines.push_back(fmt::format("  partition key {} ({:#06x})", key->index, key->value));
    }
    for (const Gid& gid : port.gids) {
      if (is_empty(gid)) continue;
      lines.push_back("  " + describe(gid) +
                      (is_used(port) ? ": " + use_of(gid, port, settings) : ""));
    }
  }
  return lines;
}

}  // namespace tutti::verbs
