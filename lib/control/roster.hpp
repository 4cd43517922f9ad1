// Who the ranks of a communicator are, and how one of them reaches the others.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "algorithms/cluster.hpp"
#include "lib/control/dial.hpp"
#include "lib/settings/settings.hpp"

namespace tutti {

// What a rank tells the others at init.
struct Card {
  std::string host_name;  // For people only: it is never resolved or compared.
  int32_t process = 0;
  uint64_t host = 0;  // Equal for ranks that share a kernel and a network namespace.
  uint32_t user = 0;
  std::string local_name;          // Of its Unix listener, if it has one.
  std::vector<Address> addresses;  // Of its TCP listeners, best first.
  uint8_t interfaces = 1;          // How many of the first addresses share the load.
  uint8_t connections = 1;
  std::vector<std::string> transports;  // Those that it may and can use, best first.
  std::string passed_over;              // Why it cannot use the others that it may.
  int32_t numa = -1;
  int32_t cache = -1;
  std::vector<uint64_t> cpus;  // A mask of the processors that it may run on.

  auto fields() {
    return std::tie(host_name, process, host, user, local_name, addresses, interfaces, connections,
                    transports, passed_over, numa, cache, cpus);
  }
};

// The names of the transports that two ranks try in turn: those of `lower`'s that both can use, up
// to shm or tcp, which need no fallback.
std::vector<std::string> transports_between(const Card& lower, const Card& higher);
// Whether shm is the first of them.
bool prefer_shm(const Card& lower, const Card& higher);

// How one rank's service reaches another's.
Route control_route_between(const Card& from, const Card& to);

struct Listener;

// What it takes to enter a job: a secret that its tickets carry, the user's own, and its name.
struct JoinKey {
  static JoinKey of(const std::string& secret, const Settings& settings);
  [[nodiscard]] Key key_of_job(uint64_t id) const;

  std::string secret;
  Key key;
};

struct Roster {
  uint64_t id = 0;
  Key key;
  std::string name;
  int rank = 0;
  // A part shares the cards of the whole job, and lists the ones that are its own.
  std::shared_ptr<const std::vector<Card>> cards;
  std::vector<int> card_of_rank;
  // Those on this rank's card. They stay open for as long as a roster holds them.
  std::vector<std::shared_ptr<const Listener>> listeners;
  JoinKey join_key;  // Empty unless replacements may come.

  [[nodiscard]] int size() const { return static_cast<int>(card_of_rank.size()); }
  [[nodiscard]] const Card& card(int peer) const { return (*cards)[card_of_rank[peer]]; }
  // Such as "rank 2 (host node7, pid 4711)".
  [[nodiscard]] std::string describe(int peer) const;
  [[nodiscard]] Cluster cluster() const;
  // The roster of `ranks`, renumbered in that order, with no door.
  [[nodiscard]] Roster only(std::span<const int> ranks) const;

  [[nodiscard]] Route control_route(int peer) const;
  // A link has one connection for each rail.
  [[nodiscard]] int rails(int peer) const;
  [[nodiscard]] Route link_route(int peer, int rail) const;
};

// A roster as tutti-info receives it.
struct FlatRoster {
  uint64_t id = 0;
  Key key;
  std::string name;
  int32_t rank = 0;
  std::vector<Card> cards;

  static FlatRoster from(const Roster& roster);
  // Throws if `rank` has no card.
  [[nodiscard]] Roster unfold() &&;
  auto fields() { return std::tie(id, key, name, rank, cards); }
};

}  // namespace tutti
