#include "lib/bootstrap/bootstrap.hpp"

#include <unistd.h>

#include "lib/bootstrap/card.hpp"
#include "lib/bootstrap/contacts.hpp"
#include "lib/bootstrap/rejoin.hpp"
#include "lib/bootstrap/ticket.hpp"
#include "lib/os/log.hpp"

namespace tutti {
namespace {

RootAddress read_noticeboard(KeyValueStore& board, const std::string& key, int rank,
                             const Host& host, InitDeadline& deadline) {
  const std::string ticket = board.await(key, deadline);
  RootAddress root = root_address_of(ticket, rank, host);
  if (board.keeps_old_tickets()) {
    root.opened_first = false;
    root.superseded = [&, key, ticket] { return board.await(key, deadline) != ticket; };
  }
  return root;
}

RootAddress find_root(const Launch& launch, const Settings& settings, const Host& host,
                      InitDeadline& deadline) {
  if (!launch.ticket.empty()) return root_address_of(launch.ticket, launch.rank, host);
  RootAddress root;
  const std::string key = "tutti/ticket/" + settings.name;
  if (!launch.store && launch.address) {
    root = root_address_at(*launch.address, launch.spare_ports, launch.rank, host, deadline);
    root.secret = digest_of(launch.job_name);
  } else if (launch.rank == 0) {
    Ticket ticket = open_ticket(settings, host, launch.one_host);
    launch.store->post(key, ticket.text, deadline);
    root = std::move(ticket.root);
  } else {
    root = read_noticeboard(*launch.store, key, launch.rank, host, deadline);
  }
  return root;
}

Roster make_roster(uint64_t job, const Key& key, const Settings& settings, int rank,
                   std::vector<Card> cards, Listeners listeners) {
  Roster roster = FlatRoster{job, key, settings.name, rank, std::move(cards)}.unfold();
  roster.listeners = std::move(listeners);
  check_transports(roster);
  return roster;
}

std::shared_ptr<Member> meet(const Launch& launch, const Settings& settings, Service& service,
                             InitDeadline& deadline) {
  const Host host = Host::survey();
  RootAddress root = find_root(launch, settings, host, deadline);
  // Whoever can read a noticeboard or a contact has a ticket, so the user's secret counts too.
  const bool ticket_suffices = !launch.ticket.empty() && !settings.survive;
  const JoinKey join_key =
      JoinKey::of(root.secret, ticket_suffices ? Settings{.name = settings.name} : settings);
  const Key& key = join_key.key;
  const Hello hello{wire_version, launch.rank, launch.size,      settings.shared(), host.key,
                    host.name,    getpid(),    settings.timeout, random_number()};
  const std::unique_ptr<Bootstrap> bootstrap =
      launch.rank == 0 ? make_root(std::move(root.listener), key, hello, deadline)
                       : make_client(std::move(root), key, hello, deadline);
  std::shared_ptr<Member> member;
  try {
    const JobInfo job = bootstrap->gather();
    Card card = make_card(settings, host, service);
    add_position(card);
    Listeners listeners = listen_for_peers(card, job, settings, host, service);
    const Key job_key = join_key.key_of_job(job.job);
    CardTree tree(service, job.job, job_key, launch.rank);
    std::vector<Card> cards = bootstrap->exchange(card, tree);
    for (Card& each : cards) prefer_proven_address(each, job);
    Roster roster = make_roster(job.job, job_key, settings, launch.rank, std::move(cards),
                                std::move(listeners));
    if (settings.survive) roster.join_key = join_key;
    member = std::make_shared<Member>(service, std::move(roster), settings);
    service.open(member);
    bootstrap->conclude(tree);
    // No init succeeds before all ranks have tied their lifelines, so every later death is known.
    if (settings.survive) {
      member->membership()->connect();
      bootstrap->conclude(tree);
    }
    return member;
  } catch (const std::exception&) {
    bootstrap->abandon(current_failure());
    if (member) service.close(*member);
    throw;
  }
}

std::shared_ptr<Member> take_place(const Settings& settings, Service& service) {
  InitDeadline deadline(settings);
  const Launch launch = find_launch(settings, deadline);
  deadline.set_rank(launch.rank);
  log(settings.verbosity, TUTTI_LOG_DEBUG,
      fmt::format("init as rank {} of {}, from {}", launch.rank, launch.size, launch.launcher));
  if (settings.rejoin) return rejoin_job(launch, settings, service, deadline);
  while (launch.size > 1) {
    try {
      return meet(launch, settings, service, deadline);
    } catch (const Superseded&) {
      continue;
    }
  }
  // Nobody will come, so the ticket's listener can close.
  if (!launch.ticket.empty()) root_address_of(launch.ticket, 0, Host::survey());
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
