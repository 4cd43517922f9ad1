// Who the ranks of a communicator are, and how one of them reaches the others.
#pragma once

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
  std::string local_name;               // Of its Unix listener, if it has one.
  std::vector<Address> addresses;       // Of its TCP listeners, best first.
  uint8_t interfaces = 1;               // How many of the first addresses share the load.
  uint8_t connections = 0;              // For each interface; 0 leaves that to the delay.
  std::vector<std::string> transports;  // The allowed ones that it can use, best first.
  std::string passed_over;              // Why it cannot use the other allowed ones.
  int32_t numa = -1;
  int32_t cache = -1;
  uint64_t machine = 0;             // Equal for ranks that share a kernel, and so its CPUs.
  std::vector<uint64_t> cpus;       // A mask of the CPUs that it may run on.
  uint32_t quota_millicpus = 0;     // Its cgroup's quota, if it has one.
  uint32_t descriptors = 1024;      // Its limit on open files.
  uint8_t threads = 0;              // 0 leaves the number to its CPUs.
  uint32_t delay_microseconds = 0;  // One way to rank 0's host; 0 if that path is short.
  double silence_in_shrink = forever;

  auto fields() {
    return std::tie(host_name, process, host, user, local_name, addresses, interfaces, connections,
                    transports, passed_over, numa, cache, machine, cpus, quota_millicpus,
                    descriptors, threads, delay_microseconds, silence_in_shrink);
  }
};

// The transports that two ranks try for a link: the modules in turn, and then a built-in one.
struct TransportChoice {
  std::vector<std::string> modules;
  bool shm = false;
  bool tcp = false;  // With `shm`, it serves if the Unix socket cannot be reached.

  [[nodiscard]] bool prefers_shm() const { return shm && modules.empty(); }
};

// The lower rank's order counts.
TransportChoice transports_between(const Card& lower, const Card& higher);

// Such as "rank 2 (host node7, pid 4711)". `name` is the communicator's, and may be empty.
std::string describe_rank(int rank, std::string_view name, std::string_view host_name, int process);

// How one rank's service reaches another's.
Route control_route_between(const Card& from, const Card& to);

struct Listener;

// The key with which a process enters a job. It follows from the secret in the job's tickets, the
// user's secret, and the communicator's name.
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
  // The listeners on this rank's card. They stay open for as long as a roster holds them.
  std::vector<std::shared_ptr<const Listener>> listeners;
  JoinKey join_key;  // Empty unless replacements may come.
  // The least Settings::silence_in_shrink of any rank, since the ranks need not agree on it.
  double shortest_silence = forever;

  [[nodiscard]] int size() const { return static_cast<int>(card_of_rank.size()); }
  [[nodiscard]] const Card& card(int peer) const { return (*cards)[card_of_rank[peer]]; }
  [[nodiscard]] std::string describe(int peer) const {
    return describe_rank(peer, name, card(peer).host_name, card(peer).process);
  }
  [[nodiscard]] bool is_remote(int peer) const { return card(peer).host != card(rank).host; }
  [[nodiscard]] Cluster cluster() const;
  // Ranks for each CPU, on the job's fullest machine. At least 1.
  [[nodiscard]] double oversubscription() const;
  // The Shape::depth that links for collectives have room for. No subset of the ranks needs more.
  [[nodiscard]] int depth() const;
  // An estimate of the one-way delay, in seconds. It is 0 if the path is short.
  [[nodiscard]] double delay_to(int peer) const;
  // The roster of `ranks`, renumbered in that order, with no join key.
  [[nodiscard]] Roster only(std::span<const int> ranks) const;

  [[nodiscard]] Route control_route(int peer) const;
  [[nodiscard]] TransportChoice transports_to(int peer) const {
    return transports_between(card(std::min(rank, peer)), card(std::max(rank, peer)));
  }
  // How many connections a link has.
  [[nodiscard]] int connections_between(int one, int other) const;
  [[nodiscard]] int connections_to(int peer) const { return connections_between(rank, peer); }
  [[nodiscard]] Route link_route(int peer, int connection) const;
};

// A roster as it travels, to tutti-info or to a replacement.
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
