#include "lib/control/roster.hpp"

#include <algorithm>
#include <map>
#include <numeric>

#include "lib/control/cores.hpp"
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

double delay_of(const Card& card) { return card.delay_microseconds * 1e-6; }

// The least and the greatest of the ranks' delays.
std::pair<double, double> delays_of(const Roster& roster) {
  std::pair delays(forever, 0.0);
  for (int rank = 0; rank < roster.size(); ++rank) {
    const double delay = delay_of(roster.card(rank));
    delays = {std::min(delays.first, delay), std::max(delays.second, delay)};
  }
  return delays;
}

// A rank may need a link to every peer, in each of many communicators. So more channels and more
// connections, which only add speed, may take a small share of its descriptors.
int connections_to_spare(const Card& card) {
  return static_cast<int>(std::min(card.descriptors / 16, 1024U));
}

int channels_of(const Roster& roster, bool has_modules) {
  const std::vector<int> threads = threads_of(*roster.cards);
  int fewest_threads = max_channels;
  int to_spare = INT32_MAX;
  // A module's link counts as several, since it has descriptors of its own and locks memory.
  int per_link = has_modules ? 4 : 1;
  for (int rank = 0; rank < roster.size(); ++rank) {
    fewest_threads = std::min(fewest_threads, threads[roster.card_of_rank[rank]]);
    to_spare = std::min(to_spare, connections_to_spare(roster.card(rank)));
    per_link = std::max(per_link, roster.connections_between(0, rank));
  }
  return std::clamp(to_spare / per_link / std::max(1, roster.size() - 1), 1, fewest_threads);
}

// Linux gives a TCP connection at most 4 MiB of send buffer, of which about 3 are on the path. This
// is how many fill a path of 10 Gbit/s.
int connections_for(double delay, int to_spare) {
  constexpr double bytes_per_second = 1.25e9;
  constexpr double bytes_per_connection = 3 << 20;
  const double most = std::clamp(to_spare, 1, 8);
  return static_cast<int>(std::min(1 + 2 * delay * bytes_per_second / bytes_per_connection, most));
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
  Route route{.addresses = tcp_addresses(from, to, 0), .is_remote = from.host != to.host};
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
  bool has_modules = false;
  for (int of = 0; of < size(); ++of) {
    const Card& its = card(of);
    const int host = numbers.try_emplace(its.host, numbers.size()).first->second;
    const int first = first_rank_on.try_emplace(its.host, of).first->second;
    cluster.sites.push_back({host, its.numa, its.cache});
    if (of == 0) continue;
    const TransportChoice choice = transports_between(card(first == of ? 0 : first), its);
    if (first != of && !choice.prefers_shm()) cluster.shared_memory = false;
    has_modules |= !choice.modules.empty();
    if (!choice.modules.empty()) price_module(cluster.costs, first == of);
  }
  cluster.oversubscription = oversubscription();
  cluster.depth = depth();

  cluster.channels = channels_of(*this, has_modules);
  // Ranks that are all equally far from the job's rank 0 may be near each other.
  const auto [nearest, farthest] = delays_of(*this);
  cluster.delay = farthest - nearest;
  return cluster;
}

double Roster::oversubscription() const { return oversubscription_of(*cards); }

int Roster::depth() const {
  bool spans_hosts = false;
  for (int of = 0; of < size(); ++of) spans_hosts |= card(of).host != card(0).host;
  return spans_hosts ? depth_for(delays_of(*this).second) : 1;
}

double Roster::delay_to(int peer) const {
  return is_remote(peer) ? std::max(delay_of(card(rank)), delay_of(card(peer))) : 0;
}

Route Roster::control_route(int peer) const {
  return control_route_between(card(rank), card(peer));
}

int Roster::connections_between(int one, int other) const {
  const Card& lower = card(std::min(one, other));
  const Card& higher = card(std::max(one, other));
  if (lower.host == higher.host) return 1;
  const auto [fewer, more] = std::minmax(lower.connections, higher.connections);
  int each = fewer > 0 ? fewer : more;
  const double delay = std::max(delay_of(lower), delay_of(higher));
  if (each == 0 && delay > 0 && transports_between(lower, higher).modules.empty()) {
    const int to_spare = std::min(connections_to_spare(lower), connections_to_spare(higher));
    each = connections_for(delay, to_spare / (size() - 1));
  }
  return std::clamp(std::min(lower.interfaces, higher.interfaces) * std::max(1, each), 1,
                    UINT8_MAX);
}

Route Roster::link_route(int peer, int connection) const {
  const TransportChoice choice = transports_to(peer);
  if (!choice.shm) {
    return {.addresses = tcp_addresses(card(rank), card(peer), connection),
            .is_remote = is_remote(peer)};
  }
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
