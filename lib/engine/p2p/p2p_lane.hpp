// The lane of a communicator's sends, receives and probes. It keeps a MatchQueue for each peer,
// and when a peer is lost only the transfers with that peer fail. A link that breaks is made again.
#pragma once

#include "lib/control/watchdog.hpp"
#include "lib/engine/lane.hpp"
#include "lib/engine/p2p/match_queue.hpp"

namespace tutti {

class P2pLane final : public Lane {
 public:
  explicit P2pLane(ControlPlane& control);
  ~P2pLane() override;

 private:
  struct Peer {
    Peer(const Roster& roster, int peer, const MatchQueue::Finish& finish)
        : number(peer), name(roster.describe(peer)), queue(roster.rank, peer, finish) {}

    int number;
    // For errors. By the time that a loss is noticed, the roster may name a replacement instead.
    std::string name;
    MatchQueue queue;
    bool active = false;
    std::optional<double> quiet_since;
    std::optional<Failure> loss;  // Until a new link shows that the peer is back.
    std::string why_closed;       // The last link's reason in brackets, or empty.
    double warned_at = -forever;
    double warned_of = -1;  // The start of the last wait that was logged.
  };

  bool advance(Backoff* backoff) override;
  void check_stall() override;
  [[nodiscard]] bool awaits_message(LinkId link) const override;
  bool discard(const Failure& cause) override;

  bool follow_view();
  static Failure absence_of(const Peer& peer);
  Peer& activate(int number);
  [[nodiscard]] bool is_active(const Peer& peer) const;
  void take_link(const ReadyLink& ready);
  void reconnect(Peer& peer);
  void finish(const Transfer& transfer, Work& work, const Failure* failure);
  void report_stalls(double time);
  void end_deadlock_in_destroy(double time);
  [[nodiscard]] std::string describe_wait(const Transfer& transfer, std::string_view verb,
                                          double seconds) const;
  void add(const Transfer& transfer, Work& work);
  bool advance(Peer& peer);
  void check_stall(Peer& peer, double time);
  void lose(Peer& peer, std::string how = "");

  const MatchQueue::Finish finish_;
  Watchdog watchdog_{control_.endpoint};
  Membership::SharedView view_;  // Null unless the communicator survives.
  std::map<int, Peer> peers_;
  std::vector<Peer*> active_;  // The peers with unfinished transfers, or that need progress.
  Stopwatch stopwatch_;
  double checked_at_ = 0;
  double searched_at_ = 0;                 // The last search for a deadlock in destroy.
  std::vector<const Transfer*> reported_;  // The transfers that are in the WaitList.
  bool has_logged_failure_ = false;
};

}  // namespace tutti
