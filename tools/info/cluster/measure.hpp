// Two ranks measure the link between them.
#pragma once

#include "lib/communicator/communicator.hpp"
#include "tools/info/cluster/survey.hpp"

namespace tutti::info::cluster {

struct Limits {
  double seconds = 0.2;  // For each direction. A slow or long link takes longer.
  double timeout = 5;    // For connecting, and for data that stands still.

  // One end stops measuring what it receives after this time, and fails after twice as long.
  [[nodiscard]] double turn() const { return seconds + timeout; }
  // A pair is over by then: two turns, and the time to connect and to part.
  [[nodiscard]] double pair() const { return 4 * turn() + 4 * timeout; }
  auto fields() { return std::tie(seconds, timeout); }
};

// What one end has seen.
struct Reading {
  std::string transport;
  std::string fallback;
  Ports ports;
  double round_trip = 0;
  double rate = 0;  // Of what this end receives.
  double spread = 1;
  std::string problem;
  bool is_cause = false;  // The problem cannot be a mere result of the other end's.

  auto fields() {
    return std::tie(transport, fallback, ports, round_trip, rate, spread, problem, is_cause);
  }
};

// Both ranks call this, with an id that has not been used before. The link is the one that `job`
// would make for them, but in a communicator of their own, so that its failure harms no other pair.
Reading measure(const Communicator& job, int peer, uint64_t id, const Limits& limits);

// Blocks until the transfer is done.
void run_transfer(Communicator& comm, const Transfer& transfer);

}  // namespace tutti::info::cluster
