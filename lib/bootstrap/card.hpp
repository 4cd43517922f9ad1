// What a rank puts on its card, and the listeners that it opens for that.
#pragma once

#include "lib/bootstrap/protocol.hpp"

namespace tutti {

using Listeners = std::vector<std::shared_ptr<const Listener>>;

// The card has no addresses yet.
Card make_card(const Settings& settings, const Host& host, const Service& service);
// Adds the NUMA node and the cache that the calling thread is bound to.
void add_position(Card& card);
void add_delay(Card& card, const JobInfo& job);
// Adds the addresses at which peers can dial this rank. They work while the result is held.
Listeners listen_for_peers(Card& card, const JobInfo& job, const Settings& settings,
                           const Host& host, Service& service);
// On a card of rank 0's host, puts first the address by which this rank reached that host.
void prefer_proven_address(Card& card, const JobInfo& job);
// Throws if this rank has no transport to one of the others.
Roster make_roster(FlatRoster flat, Listeners listeners);

}  // namespace tutti
