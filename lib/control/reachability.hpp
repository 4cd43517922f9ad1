// Which ranks on other hosts may have gone on without this rank and failed to tell it so.
//
// Ranks that shrink send a notice to those that they leave out, but a cut network loses it. If they
// have ended by the time that the network is back, they look like ranks that were killed. So shrink
// must not take a rank for dead that this rank has not heard from since it may have been cut off:
// since a remote peer fell silent, or since this process was stopped and could notice nothing.
#pragma once

#include <map>
#include <mutex>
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
  // The members of a new epoch have agreed on it, so what came before is settled.
  void on_new_epoch();

  // The remote ranks that have sent no report since one of them fell silent.
  [[nodiscard]] std::set<int> unheard_since_silence() const;
  // Whether a remote peer has yet to answer a request that was sent after this process's last stop.
  // The peer's own requests prove nothing, since the kernel may have kept them during the stop.
  [[nodiscard]] bool is_unheard_since_stop(int peer) const;

 private:
  class StopDetector;

  [[nodiscard]] std::set<int> remote_ranks() const;
  [[nodiscard]] bool is_remote(int peer) const;
  void on_stop();
  void probe_next(int after_rank, uint64_t stop);

  Service& service_;
  Member& member_;

  mutable std::mutex mutex_;
  std::map<int, double> silent_since_;
  std::map<int, double> heard_at_;
  uint64_t stops_ = 0;
  std::set<int> unheard_since_stop_;
};

}  // namespace tutti
