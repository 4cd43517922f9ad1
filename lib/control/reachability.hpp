// Tracks which ranks on other hosts may have gone on without this rank and failed to tell it so.
//
// Ranks that shrink send a notice to the ranks that they leave out, but a network partition loses
// it, and a stopped rank on another host does not get it. If they have ended by the time that it is
// back, they look like ranks that were killed. So shrink must not take a rank for dead that is
// *doubted*: one that has not been heard from since a sign of a partition. There are three such
// signs. A remote rank fell silent, to this rank or to a peer, on any communicator of the process;
// this process was stopped; or the end of its init was slow to come.
#pragma once

#include <deque>
#include <set>

#include "lib/control/context.hpp"

namespace tutti {

class Endpoint;

class Reachability {
 public:
  Reachability(Context& context, Endpoint& endpoint) : context_(context), endpoint_(endpoint) {}

  // From now on the service thread notices if the process was stopped. It stays asleep for a
  // communicator that lies on one host or is too large to shrink.
  void watch_for_stops();

  void on_silence(int peer, double since);
  void on_silence_elsewhere();
  // Each remote rank is doubted until it answers.
  void ping_remote_ranks();
  void on_report(int peer, const Report& theirs);
  // A shrink pings all ranks at once. A silence that it finds casts doubt on the silent rank alone,
  // since the hosts that refuse its connections are within reach at that very time.
  void set_shrinking(bool shrinking);
  // The members have agreed on a new epoch, which settles all earlier doubts.
  void on_new_epoch();
  // Call this before failing the communicator for a peer's silence. It spreads with the failure.
  void give_up_on(int peer);

  // The rank that the job has given up on, or -1. If that is this rank, the others may have gone
  // on.
  [[nodiscard]] int given_up() const { return given_up_; }
  [[nodiscard]] std::set<int> doubted_ranks() const;

 private:
  [[nodiscard]] std::set<int> remote_ranks() const;
  [[nodiscard]] std::set<int> unheard_since_silence() const;
  void ping_next(uint64_t round);

  Context& context_;
  Endpoint& endpoint_;
  std::atomic<int> given_up_ = -1;

  mutable std::mutex mutex_;
  std::map<int, double> silent_since_;
  std::map<int, double> heard_at_;
  std::optional<std::set<int>> unheard_in_shrink_;
  uint64_t round_ = 0;  // A new round of pings ends the one before.
  std::set<int> unanswered_;
  std::deque<int> to_ping_;
};

}  // namespace tutti
