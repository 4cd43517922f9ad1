// The lane of a communicator's sends, receives and probes. It keeps a conversation with each peer,
// and when a peer is lost only that conversation fails.
#pragma once

#include "lib/engine/conversation.hpp"
#include "lib/engine/lane.hpp"

namespace tutti {

class MessageLane final : public Lane {
 public:
  MessageLane(Member& member, const Cluster& cluster);

 private:
  struct Peer {
    Peer(int rank, int peer, const Conversation::Finish& finish)
        : number(peer), conversation(rank, peer, finish) {}

    int number;
    Conversation conversation;
    bool active = false;
    std::optional<double> quiet_since;
    std::optional<Failure> loss;
  };

  bool advance() override;
  void examine() override;
  [[nodiscard]] bool awaits_message(int peer) const override;
  void discard(const Failure& cause) override;

  bool follow_view();
  [[nodiscard]] Failure absence_of(int peer) const;
  void add(const Transfer& transfer, Work& work);
  bool advance(Peer& peer);
  void examine(Peer& peer, double time);
  void lose(Peer& peer, std::string how = "");

  const Conversation::Finish finish_;
  Membership::SharedView view_;  // Null unless the communicator survives.
  std::map<int, Peer> peers_;
  std::vector<Peer*> active_;  // Those with unfinished transfers.
  Stopwatch stopwatch_;
  double examined_at_ = 0;
};

}  // namespace tutti
