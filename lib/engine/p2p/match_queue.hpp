// The sends, receives and probes between this rank and one peer, in the protocol of envelope.hpp.
// As in MPI, each tag has a queue of unexpected messages and a queue of posted receives and probes,
// and their heads are matched.
//
// A message whose send has succeeded is never skipped: its matching receive either gets it
// or fails. That holds when a link breaks and is made again (match_queue_reset.cpp).
#pragma once

#include <memory_resource>
#include <set>

#include "lib/engine/p2p/device_end.hpp"

#include "lib/engine/p2p/envelope.hpp"
#include "lib/engine/work.hpp"

namespace tutti {

// Such as "send(16 x float32, to rank 2, tag 7)".
std::string describe(const Transfer& transfer);

class MatchQueue {
 public:
  using Finish = std::function<void(const Transfer&, Work&, const Failure*)>;

  // The peer took back what it had lent, so it has closed the link.
  struct Withdrawn : std::exception {};

  // A transfer that stands still.
  struct Stall {
    const Transfer* transfer;
    double since;
    bool blocks;  // A caller waits for its work.
  };

  // `finish` is called once for each transfer. It must outlive the queue.
  MatchQueue(int rank, int peer, const Finish& finish);

  void add(const Transfer& transfer, Work& work);
  // Does all that needs no waiting, and returns whether the peer or its link did anything.
  bool advance(Link& link);
  // The sending half of `advance`.
  bool write(Link& link);

  [[nodiscard]] bool idle() const { return pending_.empty(); }
  // Whether the peer needs further calls of `advance`, even if the queue is idle.
  [[nodiscard]] bool needs_progress() const {
    return must_flush_ || awaits_resume_ || unclaimed_ > 0;
  }
  [[nodiscard]] const Transfer& oldest() const { return *pending_.front().transfer; }
  // The envelopes sent in all, or -1 while there are more to send.
  [[nodiscard]] int64_t envelopes_sent() const {
    return queued_.empty() && lost_.empty() && !awaits_resume_ ? int64_t(announced_) : -1;
  }
  // Whether that many of the peer's envelopes have arrived, with all their data.
  [[nodiscard]] bool has_all(int64_t envelopes) const {
    return envelopes == int64_t(arrived_) && !awaits_resume_ && open_offers_.empty() &&
           receiving_.empty();
  }
  // Fails with `timeout` each transfer that has stood still for too long. Returns one that cannot
  // fail alone, because its data has begun to move. `time` is any clock that never runs back.
  const Transfer* expire(double time, const std::function<Failure(const Transfer&)>& timeout,
                         bool is_draining = false);
  // As of the last `expire`: the oldest that blocks a caller, or else the oldest.
  [[nodiscard]] std::optional<Stall> find_stall() const;

  // Takes in what a link still holds, before it is closed.
  void drain(Link& link);
  // The next two come after the link has been closed. Eager messages that have arrived can still be
  // received.

  // Fails the transfers that were in flight. The others go on over the next link, and the peer must
  // call this too. A second call before that link is used does no harm.
  void lose_link(const Failure& failure);
  void fail_all(const Failure& failure);

 private:
  enum class State : uint8_t {
    queued,    // A send, not yet announced.
    offered,   // A send that waits for its grant.
    flushing,  // An eager send, whose bytes the link has copied.
    waiting,   // A receive or a probe.
    granted,   // A receive, whose buffer no link has touched yet.
    moving,    // A link is using its buffer.
  };

  struct Pending {
    const Transfer* transfer;
    Work* work;
    State state;
    uint64_t number = UINT64_MAX;  // The number of a send's envelope.
    size_t moved = 0;              // Bytes.
    std::optional<double> still_since;
    bool has_route = false;  // A receive, whose sender has yet to say whether it streams.
  };
  using PendingRef = std::pmr::list<Pending>::iterator;

  enum class Stage : uint8_t {
    whole,  // The envelope has the data.
    lost,
    offered,
    queried,
    confirmed,
    granted,
    unclaimed,  // Granted to a receive that then timed out, so its data is kept for the next.
  };

  struct Unexpected {
    Envelope envelope;
    Stage stage = Stage::whole;
    uint64_t number = 0;
    size_t cost = 0;                     // What the message holds of the eager budget.
    std::optional<PendingRef> own_send;  // If the peer is this rank.
    std::pmr::vector<std::byte> storage;
    std::vector<std::byte> kept;  // The data of an unclaimed offer,
    size_t moved = 0;             // of which this much has come.
  };
  using UnexpectedRef = std::pmr::multimap<uint64_t, Unexpected>::iterator;

  // An envelope that has taken from the eager budget.
  struct Sent {
    uint64_t number;
    uint64_t tag;
  };
  // The budget keeps more than this many from being on their way.
  static constexpr size_t max_sent = eager_budget / eager_cost(0);

  bool announce_next(Link& link);
  bool announce(Link& link, Packet packet, const Envelope& envelope);
  bool finish_flushed(Link& link);
  bool read(Link& link, bool even_if_idle = false);
  void take_packet(Packet packet, uint64_t number, std::span<const std::byte> bytes);
  bool read_chunk(Link& link, const Message& message);
  bool keep_chunk(Link& link, const Message& message);
  void arrive(Packet packet, uint64_t number, std::span<const std::byte> bytes);
  void answered(Packet packet, uint64_t number, std::span<const std::byte> route);
  void confirmed(uint64_t number);
  void cancelled(uint64_t number);
  void match(uint64_t tag);
  void pop_heads(uint64_t tag);
  void consume(UnexpectedRef unexpected);
  void close_offer(Unexpected& unexpected, Stage stage);
  [[nodiscard]] std::optional<Failure> compare(const Transfer& receive, const Envelope& sent) const;
  void abandon(PendingRef pending);
  void send_control(Packet packet, uint64_t number);
  void finish(PendingRef pending, const Failure* failure = nullptr);

  bool grant(PendingRef receive, Unexpected& offer);
  void take_back_route(Pending& receive);
  void begin_streaming(uint64_t number);
  bool poll_devices(Link& link);

  void lose_incoming(const Failure& failure);
  void resume(uint64_t arrived);

  const int rank_;
  const int peer_;
  const Finish& finish_;
  std::pmr::unsynchronized_pool_resource pool_;
  std::pmr::list<Pending> pending_{&pool_};
  std::pmr::list<uint64_t> control_packets_{&pool_};  // The signatures of packets with no payload.
  bool must_flush_ = false;  // The peer needs something on its way, for which no transfer waits.
  bool flowed_ = false;      // Whether data has moved since the last `expire`.

  // A send passes through these, in this order. An eager one skips the two in the middle.
  std::pmr::list<PendingRef> queued_{&pool_};
  std::pmr::map<uint64_t, PendingRef> offered_{&pool_};
  std::pmr::list<PendingRef> granted_{&pool_};
  std::pmr::list<PendingRef> flushing_{&pool_};
  uint64_t announced_ = 0;
  size_t credit_ = eager_budget;

  // By tag, in order. A granted offer and its receive stay at their heads until data comes, since
  // the sender may yet cancel it.
  std::pmr::multimap<uint64_t, Unexpected> unexpected_{&pool_};
  std::pmr::multimap<uint64_t, PendingRef> posted_{&pool_};
  std::pmr::map<uint64_t, UnexpectedRef> open_offers_{
      &pool_};  // This and the next are by envelope number.
  std::pmr::map<uint64_t, PendingRef> receiving_{&pool_};
  size_t unclaimed_ = 0;
  uint64_t arrived_ = 0;    // The number of the last envelope.
  size_t eager_held_ = 0;   // Bytes of the eager budget that have not been returned as credit.
  size_t eager_freed_ = 0;  // The part of those whose messages have been received.

  // For receives on a GPU. A send that streams stays in `offered_`.
  std::set<uint64_t> unanswered_tags_;
  std::list<std::pair<uint64_t, Bytes>> routes_;  // To be sent, with their offers' numbers.
  std::list<uint64_t> streaming_;

  // For a link that breaks.
  std::unique_ptr<Sent[]> sent_ = std::make_unique_for_overwrite<Sent[]>(max_sent);  // A ring.
  size_t sent_end_ = 0;
  size_t sent_count_ = 0;
  std::pmr::list<Sent> lost_{&pool_};  // To be announced as lost, in their turn among `queued_`.
  bool awaits_resume_ = false;
  std::optional<Failure> why_lost_;
};

}  // namespace tutti
