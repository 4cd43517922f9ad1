// The sends, receives and probes between this rank and one peer, in the protocol of envelope.hpp.
// Each tag has a queue of messages and a queue of those who ask for them, and the heads are
// matched.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory_resource>
#include <set>

#include "lib/engine/envelope.hpp"
#include "lib/engine/work.hpp"

namespace tutti {

// Such as "send(16 x float32, to rank 2, tag 7)".
std::string describe(const Transfer& transfer);

class Conversation {
 public:
  using Finish = std::function<void(const Transfer&, Work&, const Failure*)>;

  // The peer took back what it had lent, so it is as good as gone.
  struct Withdrawn : std::exception {};

  // `finish` is called once for each transfer. It must outlive this.
  Conversation(int rank, int peer, const Finish& finish);

  void add(const Transfer& transfer, Work& work);
  // Does all that needs no waiting, and returns whether the peer or its link did anything.
  bool advance(Link& link);
  // The half of that which sends.
  bool write(Link& link);

  [[nodiscard]] bool idle() const { return tasks_.empty(); }
  [[nodiscard]] const Transfer& oldest() const { return *tasks_.front().transfer; }
  // Fails with `timeout` each transfer that has stood still for too long. Returns one that cannot
  // fail alone, because its data has begun to move. `time` is any clock that never runs back.
  const Transfer* expire(double time, const std::function<Failure(const Transfer&)>& timeout);
  // Only once the link is closed. Eager messages that have arrived can still be received.
  void fail_all(const Failure& failure);

 private:
  enum class State : uint8_t { queued, offered, waiting, moving };

  struct Task {
    const Transfer* transfer;
    Work* work;
    State state;
    uint64_t number = 0;  // Of its offer.
    size_t moved = 0;     // Bytes.
    std::optional<double> still_since;
  };
  using TaskRef = std::pmr::list<Task>::iterator;

  struct Arrival {
    Envelope envelope;
    std::optional<uint64_t> offer;
    std::optional<TaskRef> own_send;  // If the peer is this rank.
    std::pmr::vector<std::byte> storage;
  };
  using ArrivalRef = std::pmr::multimap<uint64_t, Arrival>::iterator;

  // A packet with no payload. A receive that drops its message ends only when it has said so.
  struct Signal {
    uint64_t signature;
    std::optional<std::pair<TaskRef, Failure>> then_fail;
  };

  bool announce(Link& link, TaskRef send);
  bool read(Link& link);
  bool read_chunk(Link& link, const Message& message);
  void arrive(Packet packet, uint64_t number, std::span<const std::byte> bytes);
  void answered(Packet packet, uint64_t number);
  void cancelled(uint64_t number);
  void match(uint64_t tag, bool link_is_drained = false);
  void consume(ArrivalRef arrival);
  [[nodiscard]] std::optional<Failure> compare(const Transfer& receive, const Envelope& sent) const;
  void withdraw(TaskRef task);
  void finish(TaskRef task, const Failure* failure = nullptr);

  const int rank_;
  const int peer_;
  const Finish& finish_;
  std::pmr::unsynchronized_pool_resource pool_;
  std::pmr::list<Task> tasks_{&pool_};
  std::pmr::list<Signal> signals_{&pool_};
  bool flowed_ = false;  // Since the last `expire`.

  // A send passes through these, in this order. An eager one skips the two in the middle.
  std::pmr::list<TaskRef> queued_{&pool_};
  std::pmr::map<uint64_t, TaskRef> offered_{&pool_};
  std::pmr::list<TaskRef> granted_{&pool_};
  std::pmr::list<TaskRef> flushing_{&pool_};
  uint64_t offers_ = 0;
  size_t credit_ = eager_budget;

  // By tag, in order. A granted offer and its receive stay at their heads until data comes, since
  // the sender may yet cancel it.
  std::pmr::multimap<uint64_t, Arrival> arrivals_{&pool_};
  std::pmr::multimap<uint64_t, TaskRef> askers_{&pool_};
  std::pmr::map<uint64_t, ArrivalRef> open_offers_{&pool_};  // By number, as is the next.
  std::pmr::map<uint64_t, TaskRef> receiving_{&pool_};
  // Tags whose head is an offer that a probe or a mismatch would act on for good. Its cancellation
  // may lie unread, so they are matched once the link is empty.
  std::pmr::set<uint64_t> doubtful_{&pool_};
  size_t eager_held_ = 0;  // Not yet returned as credit; of that, this much has been received:
  size_t eager_freed_ = 0;
};

}  // namespace tutti
