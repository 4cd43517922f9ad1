#include "lib/bootstrap/card.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <cmath>

#include "lib/bootstrap/interface_choice.hpp"
#include "lib/control/transports.hpp"
#include "lib/membership/launcher_reports.hpp"
#include "lib/modules/loader.hpp"
#include "lib/topology/quota.hpp"
#include "lib/topology/topology.hpp"

namespace tutti {
namespace {

// The address that is known to work comes first, and then those of its family.
void sort_by_likeness(std::vector<Address>& addresses, const Address& proven) {
  std::ranges::stable_sort(addresses, {}, [&](const Address& address) {
    return std::pair(address.host != proven.host, address.family != proven.family);
  });
}

std::string transports_of(const Card& card) {
  const std::string names = fmt::format("{}", fmt::join(card.transports, ", "));
  const std::string why = card.passed_over.empty() ? "" : " (" + card.passed_over + ")";
  return printable((names.empty() ? "none" : names) + why);
}

// Ranks on one host seldom get past shm, so there a later module is loaded only if a link needs it.
void add_transports(Card& card, const Settings& settings, bool one_host) {
  card.transports.clear();
  std::vector<std::string> problems;
  for (const std::string& transport : settings.transports) {
    const bool is_spare = one_host && std::ranges::count(card.transports, shm_name) > 0;
    const std::string problem =
        problem_with(transport, settings, is_spare ? Probing::files_only : Probing::load);
    if (problem.empty()) card.transports.push_back(transport);
    if (!problem.empty()) problems.push_back(problem);
  }
  // The reasons are wanted only if no transport joins two ranks, which tcp all but rules out.
  if (std::ranges::count(card.transports, tcp_name) == 0) {
    card.passed_over = fmt::format("{:.1000}", fmt::format("{}", fmt::join(problems, "; ")));
  }
}

}  // namespace

Card make_card(const Settings& settings, const Host& host, const Service& service) {
  Card card{
      .host_name = host.name,
      .process = getpid(),
      .host = host.key,
      .user = geteuid(),
      .local_name = service.local_name(),
      .connections = static_cast<uint8_t>(settings.connections),
      .machine = host.machine,
      .cpus = allowed_cpus(),
      .quota_millicpus =
          static_cast<uint32_t>(std::min(std::ceil(cpu_quota().value_or(0) * 1e3), 1e9)),
      .descriptors = static_cast<uint32_t>(std::min<int64_t>(sysconf(_SC_OPEN_MAX), INT32_MAX)),
      .threads = static_cast<uint8_t>(settings.threads),
      .silence_in_shrink = settings.silence_in_shrink()};
  add_transports(card, settings, true);
  report_own_card(card);
  return card;
}

void add_position(Card& card) {
  const Position position = position_on_this_host(card.cpus);
  card.numa = position.numa;
  card.cache = position.cache;
}

// A shorter delay is mostly that of waking the hosts, and every plan has enough in flight for it.
void add_delay(Card& card, const JobInfo& job) {
  constexpr double shortest_long_delay = 150e-6;
  const double delay = job.round_trip / 2;
  if (delay >= shortest_long_delay) card.delay_microseconds = static_cast<uint32_t>(delay * 1e6);
}

Listeners listen_for_peers(Card& card, const JobInfo& job, const Settings& settings,
                           const Host& host, Service& service) {
  if (!job.one_host) add_transports(card, settings, false);
  Listeners listeners;
  const auto listen = [&](const Address& address) {
    return listeners.emplace_back(service.listen(address, settings.ports))->address;
  };
  auto [chosen, shares_load] = choose_interfaces(host, settings.interfaces);

  if (job.one_host) {
    card.addresses = {listen(Address::loopback(0))};
  } else if (chosen.empty()) {
    const uint16_t port = listen(Address::any(0)).port;
    card.addresses = host.outside_addresses();
    if (!host.has(job.own_address)) card.addresses.push_back(job.own_address);
    sort_by_likeness(card.addresses, job.own_address);
    card.addresses.resize(std::min(card.addresses.size(), max_addresses - 1));
    card.addresses.push_back(Address::loopback(0));
    for (Address& address : card.addresses) address.port = port;
  } else {
    if (!shares_load) {
      std::ranges::stable_partition(chosen, [&](const Interface& interface) {
        return std::ranges::count(interface.addresses, job.own_address.host, &Address::host) > 0;
      });
    }
    chosen.resize(std::min(chosen.size(), max_addresses));
    for (Interface& interface : chosen) {
      sort_by_likeness(interface.addresses, job.own_address);
      card.addresses.push_back(listen(interface.addresses.front()));
    }
    std::ranges::stable_partition(card.addresses, std::not_fn(&Address::is_loopback));
    const auto outside = std::ranges::count_if(card.addresses, std::not_fn(&Address::is_loopback));
    if (shares_load && outside > 1) card.interfaces = outside;
  }
  return listeners;
}

void prefer_proven_address(Card& card, const JobInfo& job) {
  if (job.one_host || card.host != job.root_host || card.interfaces > 1) return;
  sort_by_likeness(card.addresses, job.root_address);
}

Roster make_roster(FlatRoster flat, Listeners listeners) {
  Roster roster = std::move(flat).unfold();
  roster.listeners = std::move(listeners);
  for (int peer = 0; peer < roster.size(); ++peer) {
    roster.shortest_silence =
        std::min(roster.shortest_silence, roster.card(peer).silence_in_shrink);
    const TransportChoice choice = roster.transports_to(peer);
    if (peer == roster.rank || choice.shm || choice.tcp || !choice.modules.empty()) continue;
    const auto [lower, higher] = std::minmax(roster.rank, peer);
    throw Failure(
        TUTTI_UNSUPPORTED,
        fmt::format("no transport joins {}, which can use {}, and {}, which can use {}; shm needs "
                    "one host and one user, so allow tcp in the setting transports",
                    roster.describe(lower), transports_of(roster.card(lower)),
                    roster.describe(higher), transports_of(roster.card(higher))));
  }
  return roster;
}

}  // namespace tutti
