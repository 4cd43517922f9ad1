#include "lib/bootstrap/bootstrap.hpp"

#include <unistd.h>

#include "lib/bootstrap/card.hpp"
#include "lib/bootstrap/contacts.hpp"
#include "lib/bootstrap/launchers/job_ids.hpp"
#include "lib/bootstrap/ticket.hpp"
#include "lib/bootstrap/unique_id.hpp"

namespace tutti {
namespace {

// `ticket` is one that has superseded the ticket of the last try, if any has.
RootAddress find_root_in_store(Init& init, std::optional<std::string>& ticket) {
  KeyValueStore& store = *init.launch.store;
  const std::string key = "tutti/ticket/" + init.settings.name;
  if (init.launch.rank == 0) {
    Ticket opened = open_ticket(init.settings, init.host, init.launch.one_host);
    store.publish(key, opened.text);
    return std::move(opened.root);
  }
  if (store.may_hold_stale_values() && !ticket) ticket = store.latest(key);
  // A ticket that appears from now on is this init's.
  const bool may_be_stale = ticket.has_value();
  while (!ticket && !(ticket = store.next(key))) {
    init.deadline.retry("rank 0, which has not called init: its ticket is not in the store");
  }
  RootAddress root = read_ticket(*std::exchange(ticket, std::nullopt), init.host);
  if (may_be_stale)
    root.is_superseded = [&, key] { return (ticket = store.latest(key)).has_value(); };
  root.was_listening = !may_be_stale;
  return root;
}

// What a rank keeps from one try to find rank 0 to the next.
struct RootSearch {
  std::optional<std::string> newer_ticket;
  std::optional<Resolver> resolver;
};

RootAddress find_root(Init& init, RootSearch& search) {
  const Launch& launch = init.launch;
  if (is_unique_id(launch.ticket)) return find_root_by_unique_id(init);
  if (!launch.ticket.empty()) return root_address_of(launch.ticket, launch.rank, init.host);
  if (launch.store) return find_root_in_store(init, search.newer_ticket);
  const std::string shared_secret = launch.share_secret ? launch.share_secret() : "";
  if (!search.resolver) search.resolver.emplace(launch.root_hosts(), init.host, init.deadline);
  RootAddress root =
      launch.rank == 0 ? listen_as_root(launch) : route_to_root(launch, *search.resolver);
  root.secret = digest_of(launch.job_name + shared_secret);
  return root;
}

std::shared_ptr<ControlPlane> meet_at(RootAddress root, Init& init) {
  const Settings& settings = init.settings;
  const int rank = init.launch.rank;
  // Whoever can read a store or a contact has a ticket, so the user's secret counts there too.
  const bool ticket_suffices = !init.launch.ticket.empty() && !settings.survive;
  // A unique id names its communicator already, so there each rank may choose another name.
  const Settings without_secret{.name = is_unique_id(init.launch.ticket) ? "" : settings.name};
  const JoinKey join_key = JoinKey::of(root.secret, ticket_suffices ? without_secret : settings);
  const Hello hello{wire_version,     rank,
                    init.launch.size, settings.shared(),
                    init.host.key,    init.host.name,
                    getpid(),         settings.timeout,
                    random_number(),  job_ids_of(init.launch, settings, init.host)};
  const std::unique_ptr<Bootstrap> bootstrap =
      root.listener
          ? make_root(std::move(root.listener), join_key.key, hello, init.deadline)
          : make_client(std::move(root), join_key.key, hello, init.deadline, settings.silence);
  std::shared_ptr<ControlPlane> control;
  try {
    const JobInfo job = bootstrap->gather();

    Card card = make_card(settings, init.host, init.service);
    add_position(card);
    add_delay(card, job);
    Listeners listeners = listen_for_peers(card, job, settings, init.host, init.service);
    const Key key = join_key.key_of_job(job.id);
    CardTree tree(init.service, job.id, key, rank, settings.card_fan_out(init.launch.size));
    std::vector<Card> cards = bootstrap->exchange_cards(card, tree);
    for (Card& each : cards) prefer_proven_address(each, job);

    Roster roster =
        make_roster({job.id, key, settings.name, rank, std::move(cards)}, std::move(listeners));
    if (settings.survive) roster.join_key = join_key;
    control = ControlPlane::open(init.service, std::move(roster), settings);
    const double opened_at = now();
    bootstrap->barrier(tree);
    // No init succeeds before all ranks have their lifelines, so every later death is recognised.
    if (settings.survive) {
      control->membership->connect();
      bootstrap->barrier(tree);
    }
    // If a partition has held up the barrier's last message, the others may have gone on long ago.
    if (now() - opened_at >= settings.silence / 2)
      control->endpoint.reachability.ping_remote_ranks();
    return control;
  } catch (const std::exception&) {
    bootstrap->abort(current_failure());
    throw;
  }
}

std::shared_ptr<ControlPlane> start_job(Init& init) {
  RootSearch search;
  while (init.launch.size > 1) {
    try {
      return meet_at(find_root(init, search), init);
    } catch (const Superseded&) {
      continue;
    }
  }
  // No other rank will come, so the ticket is used up, which closes its listener.
  if (!init.launch.ticket.empty()) find_root(init, search);
  return join_threads(init.settings, 1, init.service).front();
}

}  // namespace

std::shared_ptr<ControlPlane> join_job(const Settings& settings, Service& service) {
  if (settings.rejoin && !settings.survive) refuse("rejoin is set, but survive is not");
  Init init{settings, service};
  init.deadline.set_rank(init.launch.rank);
  log(settings.verbosity, TUTTI_LOG_DEBUG,
      fmt::format("init as rank {} of {}, from {}", init.launch.rank, init.launch.size,
                  init.launch.launcher));
  std::shared_ptr<ControlPlane> control = settings.rejoin ? rejoin_job(init) : start_job(init);
  if (settings.store && !control->roster().join_key.key.empty())
    publish_contact(settings, control->roster());
  save_contacts(*control);
  return control;
}

std::vector<std::shared_ptr<ControlPlane>> join_threads(const Settings& settings, int size,
                                                        Service& service) {
  const Host host = Host::survey();
  Card card = make_card(settings, host, service);
  Listeners listeners;
  if (size > 1 && !transports_between(card, card).prefers_shm()) {
    listeners = listen_for_peers(card, {}, settings, host, service);
  }
  Roster roster =
      make_roster({random_number(), random_text(), settings.name, 0, std::vector<Card>(size, card)},
                  std::move(listeners));
  std::vector<std::shared_ptr<ControlPlane>> ranks;
  for (; roster.rank < size; ++roster.rank)
    ranks.push_back(ControlPlane::open(service, roster, settings));
  for (const auto& control : ranks) {
    if (settings.survive) control->membership->connect();
  }
  return ranks;
}

std::string create_ticket(const Settings& settings) {
  return keep_ticket(open_ticket(settings, Host::survey(), false));
}

}  // namespace tutti
