#include "lib/control/roster.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>

#include "lib/modules/loader.hpp"
#include "lib/os/log.hpp"

namespace tutti {
namespace {

bool allows(const Card& card, std::string_view name) {
  return std::ranges::count(card.transports, name, transport_name) > 0;
}

bool share_unix_sockets(const Card& one, const Card& other) {
  return one.host == other.host && one.user == other.user && !one.local_name.empty() &&
         !other.local_name.empty();
}

// On one host, loopback comes first. From another host, loopback and any address that both hosts
// have, such as a container bridge's, would lead back here, so they are a last resort.
std::vector<Address> tcp_addresses(const Card& from, const Card& to, int connection) {
  std::vector<Address> addresses = to.addresses;
  if (from.host == to.host) {
    std::ranges::stable_partition(addresses, &Address::is_loopback);
    return addresses;
  }
  if (to.interfaces > 1 && to.interfaces <= addresses.size()) {
    std::swap(addresses.front(), addresses[connection % to.interfaces]);
  }
  std::ranges::stable_partition(addresses, [&](const Address& address) {
    return !address.is_loopback() &&
           std::ranges::count(from.addresses, address.host, &Address::host) == 0;
  });
  return addresses;
}

// A module is taken to bypass the kernel. It moves a buffer as it lies, so a sum also pays for the
// copies that only a sum needs. Between hosts, these are round figures for a 100 Gb/s fabric.
void price_module(Costs& costs, bool between_hosts) {
  if (between_hosts) costs.network = {1.5e-6, 0.2e-6, 0.2e-6, 12e9};
  costs.loopback = {0.3e-6, 0.1e-6, 0.1e-6, 12e9};
  costs.reduce = 7e9;
}

}  // namespace

TransportChoice transports_between(const Card& lower, const Card& higher) {
  TransportChoice choice{.tcp = allows(lower, tcp_name) && allows(higher, tcp_name)};
  for (const std::string& transport : lower.transports) {
    const std::string name = transport_name(transport);
    if (!allows(higher, name) || (name == shm_name && !share_unix_sockets(lower, higher))) continue;
    choice.shm = name == shm_name;
    if (choice.shm || name == tcp_name) break;
    choice.modules.push_back(name);
  }
  return choice;
}

Route control_route_between(const Card& from, const Card& to) {
  Route route{tcp_addresses(from, to, 0)};
  if (share_unix_sockets(from, to)) {
    route.addresses.insert(route.addresses.begin(), {Address::Family::local, to.local_name});
  }
  return route;
}

JoinKey JoinKey::of(const std::string& secret, const Settings& settings) {
  return {secret, derive_key({secret + settings.secret, settings.name})};
}

Key JoinKey::key_of_job(uint64_t id) const { return derive_key({key, "job", std::to_string(id)}); }

Roster Roster::only(std::span<const int> ranks) const {
  Roster part = *this;
  part.join_key = {};
  part.card_of_rank.clear();
  for (const int peer : ranks) {
    if (peer == rank) part.rank = part.size();
    part.card_of_rank.push_back(card_of_rank[peer]);
  }
  return part;
}

std::string describe_rank(int rank, std::string_view name, std::string_view host_name,
                          int process) {
  const std::string who =
      fmt::format("rank {}{}", rank, name.empty() ? "" : fmt::format(" of \"{}\"", name));
  return host_name.empty()
             ? who
             : fmt::format("{} (host {}, pid {})", who, printable(host_name), process);
}

Cluster Roster::cluster() const {
  Cluster cluster;
  std::map<uint64_t, int> first_rank_on;
  std::map<uint64_t, int> numbers;
  for (int of = 0; of < size(); ++of) {
    const Card& its = card(of);
    const int host = numbers.try_emplace(its.host, numbers.size()).first->second;
    const int first = first_rank_on.try_emplace(its.host, of).first->second;
    cluster.sites.push_back({host, its.numa, its.cache});
    if (of == 0) continue;
    const TransportChoice choice = transports_between(card(first == of ? 0 : first), its);
    if (first != of && !choice.prefers_shm()) cluster.shared_memory = false;
    if (!choice.modules.empty()) price_module(cluster.costs, first == of);
  }
  cluster.oversubscription = oversubscription();
  return cluster;
}

double Roster::oversubscription() const {
  struct Load {
    int ranks = 0;
    std::vector<uint64_t> cpus;
  };
  std::map<uint64_t, Load> hosts;
  for (const Card& card : *cards) {
    Load& load = hosts[card.host];
    ++load.ranks;
    load.cpus.resize(std::max(load.cpus.size(), card.cpus.size()));
    for (size_t word = 0; word < card.cpus.size(); ++word) load.cpus[word] |= card.cpus[word];
  }
  double most = 1;
  for (const auto& [host, load] : hosts) {
    double cpus = 0;
    for (const uint64_t word : load.cpus) cpus += std::popcount(word);
    if (cpus > 0) most = std::max(most, load.ranks / cpus);
  }
  return most;
}

Route Roster::control_route(int peer) const {
  return control_route_between(card(rank), card(peer));
}

int Roster::connections_to(int peer) const {
  const Card& mine = card(rank);
  const Card& theirs = card(peer);
  if (mine.host == theirs.host) return 1;
  const int interfaces = std::min(mine.interfaces, theirs.interfaces);
  return std::clamp(interfaces * std::min(mine.connections, theirs.connections), 1, UINT8_MAX);
}

Route Roster::link_route(int peer, int connection) const {
  const TransportChoice choice = transports_to(peer);
  if (!choice.shm) return {tcp_addresses(card(rank), card(peer), connection)};
  Route route = control_route(peer);
  if (!choice.tcp) route.addresses.resize(1);
  return route;
}

FlatRoster FlatRoster::from(const Roster& roster) {
  FlatRoster flat{roster.id, roster.key, roster.name, roster.rank};
  for (int of = 0; of < roster.size(); ++of) flat.cards.push_back(roster.card(of));
  return flat;
}

Roster FlatRoster::unfold() && {
  if (rank < 0 || rank >= std::ssize(cards)) throw Malformed();
  std::vector<int> card_of_rank(cards.size());
  std::iota(card_of_rank.begin(), card_of_rank.end(), 0);
  auto shared = std::make_shared<const std::vector<Card>>(std::move(cards));
  return {id, std::move(key), std::move(name), rank, std::move(shared), std::move(card_of_rank)};
}

}  // namespace tutti
