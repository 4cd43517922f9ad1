// The cost model. An algorithm's price is a sum of a few patterns of traffic, in which the size of
// a message is a fraction of the call's larger buffer.
#pragma once

#include <cstddef>

#include "algorithms/layout.hpp"
#include "algorithms/plan.hpp"

namespace tutti::algorithms {

// A time in seconds, in parts. The network and the CPUs work in parallel, and waiting adds to both.
struct Price {
  double waiting = 0;  // For latency, and for a turn on an oversubscribed core.
  double path = 0;     // The work that has to be done one piece after another.
  double total = 0;    // The work of all the ranks, which their cores share.
  double wire = 0;     // The time of the busiest host's link.

  friend Price operator+(const Price& a, const Price& b) {
    return {a.waiting + b.waiting, a.path + b.path, a.total + b.total, a.wire + b.wire};
  }
  friend Price operator*(double times, const Price& a) {
    return {times * a.waiting, times * a.path, times * a.total, times * a.wire};
  }
};

class Model;

// What goes along a tree: the caller's elements, or a reduction's partial sums, which may be wider.
enum class Payload : uint8_t { elements, sums };

// Prices patterns of traffic within teams of one kind, which all work at the same time.
struct TeamModel {
  // What one message costs, over all its tiles.
  struct Message {
    double waiting;
    double send;
    double resend;  // To a further peer, in the same step.
    double receive;
    double wire;
  };

  // One round, in which each member sends to some peers and receives from as many.
  [[nodiscard]] Price exchange(double peers, double part) const;
  // One round with all the other members. In `allgather` they all get the same bytes.
  [[nodiscard]] Price exchange(double part) const { return exchange(size - 1, part); }
  [[nodiscard]] Price allgather(double part) const;
  // One round between the root and all the others. In `broadcast` they all get the same bytes.
  [[nodiscard]] Price gather(double part) const;
  [[nodiscard]] Price scatter(double part) const;
  [[nodiscard]] Price broadcast(double part) const;
  // Partners at distance 1, 2, 4, ..., with `volume` in all of a member's messages together.
  [[nodiscard]] Price doubling(double volume) const;
  // One way along a tree.
  [[nodiscard]] Price binomial(double part) const;
  [[nodiscard]] Price pipeline(int arity, double part, int trees = 1) const;

  [[nodiscard]] int rounds() const;
  // The mean size of an element, as a multiple of the caller's, over `hops` successive messages of
  // a reduction. All are partial sums, except a first one that holds a member's input.
  [[nodiscard]] double width(int hops) const;
  [[nodiscard]] Message message(double part) const;
  [[nodiscard]] Price rooted(const Message& m, double root, double other) const;

  const Model& model;
  LinkCosts link;
  int size;
  int teams = 1;
  bool shared_memory = false;
  double crossing = 0;       // The fraction of the messages that leave their host.
  double ranks_per_nic = 1;  // How many members send them through one host's link.
  bool has_inputs = true;    // Otherwise the members of a reduction start with partial sums.
};

// Prices one call in plans of one shape.
class Model {
 public:
  // `delay` is a lower bound on the network's latency.
  Model(const Layout& agreed, const Shape& shape, size_t bytes, int partial_ratio, double delay);

  // All the ranks, with peers anywhere, or with peers next to them in the layout.
  [[nodiscard]] TeamModel all() const;
  [[nodiscard]] TeamModel ring() const;
  // `local` is the ranks of each host; `across` is teams that have one rank from each host.
  [[nodiscard]] TeamModel local() const;
  [[nodiscard]] TeamModel across(int teams = 1) const;

  // One way along a tree over all the tiers. In `binomial_gather`, messages grow towards the root.
  [[nodiscard]] Price binomial(Payload payload) const;
  [[nodiscard]] Price binomial_gather() const;
  [[nodiscard]] Price pipeline(Payload payload, int arity, int trees = 1) const;

  // Work of the busiest rank on its own memory.
  [[nodiscard]] Price add(double part) const;
  [[nodiscard]] Price copy(double part) const;
  [[nodiscard]] bool stays_in_cache() const;
  // For a plan that waits anew for each group of tiles, or for each few that are in flight
  // together.
  [[nodiscard]] Price in_lockstep(Price price, int in_flight = 1) const;

  [[nodiscard]] double seconds(const Price& price) const;

  const Layout& layout;
  double n;      // The number of ranks.
  double ratio;  // Query::partial_ratio, or 1 if the shape has no partial sums.

 private:
  friend struct TeamModel;
  [[nodiscard]] TeamModel tier(int level) const;

  LinkCosts network_;
  double bytes_;
  double tiles_;
  double groups_;
  double turn_;
};

}  // namespace tutti::algorithms
