#include "transports/verbs/ports.hpp"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <strings.h>

#include <algorithm>
#include <bit>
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

int common_prefix_bits(const Gid& one, const Gid& other) {
  const auto [mine, theirs] = std::ranges::mismatch(one.bytes, other.bytes);
  const int whole = 8 * static_cast<int>(mine - one.bytes.begin());
  return mine == one.bytes.end() ? whole : whole + std::countl_zero<uint8_t>(*mine ^ *theirs);
}

bool is_named(const Port& port, const std::string& name) {
  return strcasecmp(name.c_str(), port.device.c_str()) == 0 ||
         strcasecmp(name.c_str(), port.name().c_str()) == 0;
}

bool is_used(const Port& port) { return port.unused.empty(); }

// Leaves only those of the used ports that do best by a measure.
void keep_best(std::span<Port> ports, const char* otherwise, double (*measure)(const Port&)) {
  double best = 0;
  for (const Port& port : ports) best = is_used(port) ? std::max(best, measure(port)) : best;
  for (Port& port : ports) {
    if (is_used(port) && measure(port) < best) port.unused = otherwise;
  }
}

double routable(const Port& port) {
  return !port.ethernet || std::ranges::any_of(port.gids, [](const Gid& gid) {
    return !is_empty(gid) && reach_of(gid) < Reach::link_local;
  });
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
  if (!usable.empty() && usable.front().index == gid.index) return "preferred";
  if (settings.gid) return "not used, since verbs_gid names another";
  if (std::ranges::count(usable, gid.index, &Gid::index) == 0)
    return "not used, since better ones exist";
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
    if (key == "verbs_pin") settings.pin = value == "1";
    std::istringstream names(key == "verbs_devices" ? value : "");
    for (std::string name; std::getline(names, name, ',');) settings.devices.push_back(name);
  }
  return settings;
}

void choose_ports(std::span<Port> ports, const VerbsSettings& settings) {
  for (Port& port : ports) {
    if (!is_used(port)) continue;
    const auto names_it = [&](const std::string& name) { return is_named(port, name); };
    if (!settings.devices.empty() && std::ranges::none_of(settings.devices, names_it)) {
      port.unused = "verbs_devices leaves it out";
    } else if (usable_gids(port, settings).empty()) {
      port.unused = settings.gid ? fmt::format("it has no GID {} (verbs_gid)", *settings.gid)
                                 : "it has no GID, so its interface has no address";
    }
  }
  // InfiniBand comes before nearness, so that the ranks of a host all choose the same fabric.
  if (settings.devices.empty()) {
    keep_best(ports, "InfiniBand is preferred",
              [](const Port& port) { return 1.0 * !port.ethernet; });
    keep_best(ports, "another port has a routable GID", routable);
    keep_best(ports, "another port is faster", [](const Port& port) { return port.gigabits; });
    keep_best(ports, "another port is nearer", [](const Port& port) { return 1.0 * port.near; });
  }
  size_t used = 0;
  for (Port& port : ports) {
    if (is_used(port) && ++used > max_rails) port.unused = "a rank uses four ports at most";
  }
}

std::vector<Port> chosen_ports(std::span<const Port> ports, const VerbsSettings& settings) {
  std::vector<Port> chosen;
  for (const std::string& name : settings.devices) {
    const auto is_it = [&](const Port& port) { return is_used(port) && is_named(port, name); };
    if (std::ranges::none_of(ports, is_it)) {
      throw Failure(TUTTI_INVALID_ARGUMENT,
                    fmt::format("verbs_devices names \"{}\", which is no usable port; {}", name,
                                list_reasons(ports)));
    }
    // The order of the setting counts, since a rank's n-th port is joined to its peer's n-th.
    std::ranges::copy_if(ports, std::back_inserter(chosen), [&](const Port& port) {
      return is_it(port) && std::ranges::count(chosen, port.name(), &Port::name) == 0;
    });
  }
  if (settings.devices.empty()) std::ranges::copy_if(ports, std::back_inserter(chosen), is_used);
  if (chosen.empty()) {
    const bool mistaken = settings.gid && !ports.empty();
    throw Failure(mistaken ? TUTTI_INVALID_ARGUMENT : TUTTI_UNSUPPORTED, list_reasons(ports));
  }
  return chosen;
}

std::vector<Gid> usable_gids(const Port& port, const VerbsSettings& settings) {
  std::vector<Gid> gids = port.gids;
  std::erase_if(gids, [&](const Gid& gid) {
    return is_empty(gid) || gid.index != settings.gid.value_or(gid.index);
  });
  std::ranges::stable_sort(gids, {}, reach_of);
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
    for (const Gid& gid : port.gids) {
      if (is_empty(gid)) continue;
      lines.push_back("  " + describe(gid) +
                      (is_used(port) ? ": " + use_of(gid, port, settings) : ""));
    }
  }
  return lines;
}

}  // namespace tutti::verbs
