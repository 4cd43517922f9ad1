#include "lib/bootstrap/bootstrap.hpp"

#include <unistd.h>

#include "lib/os/log.hpp"
#include "lib/bootstrap/card.hpp"
#include "lib/bootstrap/contacts.hpp"
#include "lib/bootstrap/rejoin.hpp"
#include "lib/bootstrap/ticket.hpp"

namespace tutti {
namespace {

Venue read_noticeboard(Noticeboard& board, const std::string& key, int rank, const Host& host,
                       Patience& patience) {
  const std::string ticket = board.await(key, patience);
  Venue venue = venue_of(ticket, rank, host);
  if (board.keeps_old_tickets()) {
    venue.opened_first = false;
    venue.superseded = [&, key, ticket] { return board.await(key, patience) != ticket; };
  }
  return venue;
}

Venue find_venue(const Launch& launch, const Settings& settings, const Host& host,
                 Patience& patience) {
  if (!launch.ticket.empty()) return venue_of(launch.ticket, launch.rank, host);
  Venue venue;
  const std::string key = "tutti/ticket/" + settings.name;
  if (!launch.noticeboard && launch.address) {
    venue = venue_at(*launch.address, launch.spare_ports, launch.rank, host, patience);
    venue.secret = digest_of(launch.job_name);
  } else if (launch.rank == 0) {
    Ticket ticket = open_ticket(settings, host, launch.one_host);
    launch.noticeboard->post(key, ticket.text, patience);
    venue = std::move(ticket.venue);
  } else {
    venue = read_noticeboard(*launch.noticeboard, key, launch.rank, host, patience);
  }
  return venue;
}

Roster make_roster(uint64_t job, const Key& key, const Settings& settings, int rank,
                   std::vector<Card> cards, Listeners listeners) {
  Roster roster = FlatRoster{job, key, settings.name, rank, std::move(cards)}.unfold();
  roster.listeners = std::move(listeners);
  check_transports(roster);
  return roster;
}

std::shared_ptr<Member> meet(const Launch& launch, const Settings& settings, Service& service,
                             Patience& patience) {
  const Host host = Host::survey();
  Venue venue = find_venue(launch, settings, host, patience);
  // Whoever can read a noticeboard or a contact has a ticket, so the user's secret counts too.
  const bool ticket_suffices = !launch.ticket.empty() && !settings.survive;
  const Door door =
      Door::of(venue.secret, ticket_suffices ? Settings{.name = settings.name} : settings);
  const Key& key = door.key;
  const Hello hello{wire_version, launch.rank, launch.size,      settings.shared(), host.key,
                    host.name,    getpid(),    settings.timeout, random_number()};
  const std::unique_ptr<Meeting> meeting =
      launch.rank == 0 ? chair_meeting(std::move(venue.listener), key, hello, patience)
                       : attend_meeting(std::move(venue), key, hello, patience);
  std::shared_ptr<Member> member;
  try {
    const Verdict verdict = meeting->gather();
    Card card = make_card(settings, host, service);
    add_position(card);
    Listeners listeners = listen_for_peers(card, verdict, settings, host, service);
    const Key job_key = door.key_of_job(verdict.job);
    Relay relay(service, verdict.job, job_key, launch.rank);
    std::vector<Card> cards = meeting->exchange(card, relay);
    for (Card& each : cards) prefer_proven_address(each, verdict);
    Roster roster = make_roster(verdict.job, job_key, settings, launch.rank, std::move(cards),
                                std::move(listeners));
    if (settings.survive) roster.door = door;
    member = std::make_shared<Member>(service, std::move(roster), settings);
    service.open(member);
    meeting->conclude(relay);
    // No init succeeds before all ranks have tied their lifelines, so every later death is known.
    if (settings.survive) {
      member->membership()->connect();
      meeting->conclude(relay);
    }
    return member;
  } catch (const std::exception&) {
    meeting->abandon(current_failure());
    if (member) service.close(*member);
    throw;
  }
}

std::shared_ptr<Member> take_place(const Settings& settings, Service& service) {
  Patience patience(settings);
  const Launch launch = find_launch(settings, patience);
  patience.set_rank(launch.rank);
  log(settings.verbosity, TUTTI_LOG_DEBUG,
      fmt::format("init as rank {} of {}, from {}", launch.rank, launch.size, launch.launcher));
  if (settings.rejoin) return rejoin_job(launch, settings, service, patience);
  while (launch.size > 1) {
    try {
      return meet(launch, settings, service, patience);
    } catch (const Superseded&) {
      continue;
    }
  }
  // Nobody will come, so the ticket's listener can close.
  if (!launch.ticket.empty()) venue_of(launch.ticket, 0, Host::survey());
  return join_threads(settings, 1, service).front();
}

}  // namespace

std::shared_ptr<Member> join_job(const Settings& settings, Service& service) {
  if (settings.rejoin && !settings.survive) refuse("rejoin is set, but survive is not");
  std::shared_ptr<Member> member = take_place(settings, service);
  try {
    post_contact(*member);
    save_contacts(*member);
  } catch (const std::exception&) {
    service.close(*member);
    throw;
  }
  return member;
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
  for (const auto& member : members) {
    if (settings.survive) member->membership()->connect();
  }
  return members;
}

std::string create_ticket(const Settings& settings) {
  return keep_ticket(open_ticket(settings, Host::survey(), false));
}

}  // namespace tutti
