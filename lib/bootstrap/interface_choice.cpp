#include "lib/bootstrap/interface_choice.hpp"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>

#include "lib/settings/settings.hpp"

namespace tutti {
namespace {

struct Subnet {
  [[nodiscard]] bool has(const Address& address) const {
    if (address.family != base.family) return false;
    for (int bit = 0; bit < bits; ++bit) {
      if (((address.host[bit / 8] ^ base.host[bit / 8]) & (0x80 >> bit % 8)) != 0) return false;
    }
    return true;
  }

  Address base;
  int bits = 0;
};

// An address alone is a subnet too. No interface has a slash in its name.
std::optional<Subnet> parse_subnet(const std::string& item) {
  const size_t slash = item.find('/');
  const std::optional<Address> base = Address::parse_numeric(item.substr(0, slash), 0);
  if (!base && slash == std::string::npos) return std::nullopt;
  if (!base) refuse("the setting interface has \"{}\", which is no subnet like 10.0.0.0/8", item);
  const int all = static_cast<int>(8 * base->host.size());
  if (slash == std::string::npos) return Subnet{*base, all};
  const std::string origin = fmt::format("the length of {} in the setting interface", item);
  return Subnet{*base, parse_integer(origin, item.substr(slash + 1), 0, all)};
}

bool is_like(const Interface& interface, const std::string& glob) {
  return fnmatch(glob.c_str(), interface.name.c_str(), FNM_CASEFOLD) == 0;
}

// A name is a prefix only if no interface has it in full: eth1 must not put load on eth10.
std::vector<Interface> selected_by(const std::string& item, bool exact,
                                   std::vector<Interface> all) {
  if (const std::optional<Subnet> subnet = parse_subnet(item)) {
    for (Interface& interface : all) {
      std::erase_if(interface.addresses, [&](const Address& one) { return !subnet->has(one); });
    }
    std::erase_if(all, [](const Interface& interface) { return interface.addresses.empty(); });
    return all;
  }
  exact =
      exact || std::ranges::any_of(all, [&](const Interface& one) { return is_like(one, item); });
  std::erase_if(all,
                [&](const Interface& one) { return !is_like(one, exact ? item : item + "*"); });
  return all;
}

// An interface that loses its last address of one family to a subnet is excluded as a whole.
void exclude(const std::string& item, bool exact, std::vector<Interface>& interfaces) {
  const std::optional<Subnet> subnet = parse_subnet(item);
  for (Interface& interface : interfaces) {
    std::vector<Address>& addresses = interface.addresses;
    const bool is_excluded =
        subnet
            ? std::erase_if(addresses, [&](const Address& one) { return subnet->has(one); }) > 0 &&
                  std::ranges::count(addresses, subnet->base.family, &Address::family) == 0
            : is_like(interface, exact ? item : item + "*");
    if (is_excluded) addresses.clear();
  }
  std::erase_if(interfaces, [](const Interface& interface) { return interface.addresses.empty(); });
}

}  // namespace

InterfaceChoice choose_interfaces(const Host& host, std::span<const std::string> items) {
  if (items.empty()) return {};
  std::vector<Interface> all = host.interfaces;
  std::ranges::stable_partition(all, std::not_fn(&Interface::is_unlikely));
  InterfaceChoice choice;
  std::vector<Interface>& chosen = choice.interfaces;
  // As in NCCL, a ^ or an = holds for the rest of the list.
  bool excludes = false, exact = false;
  for (const std::string& text : items) {
    const size_t signs = std::min(text.find_first_not_of("^= \t"), text.size());
    if (!excludes && text.find('^') < signs) {
      excludes = true;
      if (!choice.shares_load) chosen = all;
    }
    exact = exact || text.find('=') < signs;
    const std::string item = text.substr(signs);
    if (item.empty()) continue;
    if (excludes) {
      exclude(item, exact, chosen);
      continue;
    }
    choice.shares_load = true;
    for (Interface& interface : selected_by(item, exact, all)) {
      if (std::ranges::count(chosen, interface.name, &Interface::name) == 0) {
        chosen.push_back(std::move(interface));
      }
    }
  }
  if (!chosen.empty()) return choice;
  std::vector<std::string_view> names(host.interfaces.size());
  std::ranges::transform(host.interfaces, names.begin(), &Interface::name);
  refuse(
      "the setting interface is \"{}\", but the interfaces of host {} that have an address are {}",
      fmt::join(items, ","), host.name, fmt::join(names, ", "));
}

}  // namespace tutti
