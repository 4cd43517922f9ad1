// Which ranks on other hosts may have gone on without this rank and failed to tell it so.
//
// Ranks that shrink send a notice to those that they leave out, but a cut network loses it. If they
// have ended by the time that the network is back, they look like ranks that were killed. So shrink
// must not take a rank for dead that has not been heard from since a sign of a cut: a remote rank
// fell silent, to this rank or to a peer, on this communicator or on another of the process; or
// this process was stopped and could notice nothing.
#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "lib/control/service.hpp"

namespace tutti {

class Member;

class Reachability {
 public:
  Reachability(Service& service, Member& member) : service_(service), member_(member) {}

  // From now on the service thread notices if the process was stopped. It stays asleep for a
  // communicator that lies on one host or is too large to shrink.
  void watch_for_stops();

  // These ignore a peer on this host.
  void on_silence(int peer, double since);
  void on_report(int peer);
  void on_silence_elsewhere();
  // A shrink asks all ranks at once. A silence that it finds casts doubt on the silent rank alone,
  // since the hosts of those that refuse are within reach at that very time.
  void set_shrinking(bool shrinking);
  // The members of a new epoch have agreed on it, so what came before is settled.
  void on_new_epoch();

  // The remote ranks that may lie beyond a cut.
  [[nodiscard]] std::set<int> doubted_ranks() const;
  [[nodiscard]] bool is_remote(int peer) const;

 private:
  class StopDetector;

  [[nodiscard]] std::set<int> remote_ranks() const;
  [[nodiscard]] bool can_shrink() const;
  [[nodiscard]] std::set<int> unheard_since_silence() const;
  void probe_remote_ranks();
  void probe_next(uint64_t round);

  Service& service_;
  Member& member_;

  mutable std::mutex mutex_;
  std::map<int, double> silent_since_;
  std::map<int, double> heard_at_;
  std::optional<std::set<int>> unheard_in_shrink_;
  uint64_t round_ = 0;  // Of probes. A new round ends the one before.
  std::set<int> unanswered_;
  std::deque<int> to_probe_;
};

}  // namespace tutti
