#include "lib/rendezvous/rendezvous.hpp"

#include <unistd.h>

#include <numeric>

#include "lib/base/log.hpp"
#include "lib/rendezvous/card.hpp"
#include "lib/rendezvous/launch.hpp"
#include "lib/rendezvous/ticket.hpp"

namespace tutti {
namespace {

Venue find_venue(const Launch& launch, const Settings& settings, const Host& host,
                 Patience& patience) {
  if (!launch.ticket.empty()) return venue_of(launch.ticket, launch.rank, host);
  Venue venue;
  const std::string key = "tutti/ticket/" + settings.name;
  if (!launch.noticeboard) {
    venue = venue_at(launch.address.value(), launch.rank, host, patience);
  } else if (launch.rank == 0) {
    Ticket ticket = open_ticket(settings, host, launch.one_host);
    launch.noticeboard->post(key, ticket.text, patience);
    venue = std::move(ticket.venue);
  } else {
    venue = venue_of(launch.noticeboard->await(key, patience), launch.rank, host);
  }
  // Whoever can read a noticeboard has its ticket, so the user's secret counts there too.
  venue.secret += settings.secret;
  return venue;
}

Roster make_roster(uint64_t job, const std::string& secret, const Settings& settings, int rank,
                   std::vector<Card> cards, Listeners listeners) {
  const Key key = derive_key({secret, "job", std::to_string(job)});
  Roster roster = FlatRoster{job, key, settings.name, rank, std::move(cards)}.unfold();
  roster.listeners = std::move(listeners);
  check_transports(roster);
  return roster;
}

std::shared_ptr<Member> meet(const Launch& launch, const Settings& settings, Service& service) {
  const Host host = Host::survey();
  Patience patience(settings);
  Venue venue = find_venue(launch, settings, host, patience);
  const std::string secret = venue.secret;
  const Key key = derive_key({secret, settings.name});
  const Hello hello{wire_version, launch.rank, launch.size,      settings.shared(), host.key,
                    host.name,    getpid(),    settings.timeout, random_number()};
  const std::unique_ptr<Meeting> meeting =
      launch.rank == 0 ? chair_meeting(std::move(venue.listener), key, hello, patience)
                       : attend_meeting(std::move(venue), key, hello, patience);
  std::shared_ptr<Member> member;
  try {
    const Verdict verdict = meeting->gather();
    Card card = make_card(settings, host, service);
    Listeners listeners = listen_for_peers(card, verdict, settings, host, service);
    std::vector<Card> cards = meeting->exchange(card);
    prefer_proven_address(cards, verdict);
    Roster roster = make_roster(verdict.job, secret, settings, launch.rank, std::move(cards),
                                std::move(listeners));
    member = std::make_shared<Member>(service, std::move(roster), settings);
    service.open(member);
    meeting->conclude();
    return member;
  } catch (const std::exception&) {
    meeting->abandon(current_failure());
    if (member) service.close(*member);
    throw;
  }
}

}  // namespace

std::shared_ptr<Member> join_job(const Settings& settings, Service& service) {
  const Launch launch = find_launch(settings);
  log(settings.verbosity, TUTTI_LOG_DEBUG,
      fmt::format("init as rank {} of {}, from {}", launch.rank, launch.size, launch.launcher));
  if (launch.size > 1) return meet(launch, settings, service);
  // Nobody will come, so the ticket's listener can close.
  if (!launch.ticket.empty()) venue_of(launch.ticket, 0, Host::survey());
  return join_threads(settings, 1, service).front();
}

std::vector<std::shared_ptr<Member>> join_threads(const Settings& settings, int size,
                                                  Service& service) {
  const Host host = Host::survey();
  Card card = make_card(settings, host, service);
  Listeners listeners;
  if (size > 1 && !prefer_shm(card, card)) {
    listeners = listen_for_peers(card, {}, settings, host, service);
  }
  Roster roster = make_roster(random_number(), random_text(), settings, 0,
                              std::vector<Card>(size, card), std::move(listeners));
  std::vector<std::shared_ptr<Member>> members;
  for (roster.rank = 0; roster.rank < size; ++roster.rank) {
    members.push_back(std::make_shared<Member>(service, roster, settings));
  }
  for (const auto& member : members) service.open(member);
  return members;
}

std::string create_ticket(const Settings& settings) {
  return keep_ticket(open_ticket(settings, Host::survey(), false));
}

}  // namespace tutti
