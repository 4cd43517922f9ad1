// What carries out a collective for the lane. lib/host has the executor for host memory, and
// lib/gpu the one for CUDA memory. CommitLoop wraps an executor so that it survives the loss of
// ranks.
#pragma once

#include <functional>

#include "lib/control/protocol.hpp"
#include "lib/engine/operation.hpp"
#include "lib/os/backoff.hpp"

namespace tutti {

// Where an executor finds its links: in a lane, or in a simulation.
class PeerLinks {
 public:
  virtual ~PeerLinks() = default;

  // Null until the link has been requested by either end, made, and collected.
  virtual Link* operator[](LinkId id) const = 0;
  [[nodiscard]] virtual int peer_of(const Link& link) const = 0;
  virtual void request(LinkId id) = 0;
  // Takes up the links that are ready, and returns whether there were any.
  virtual bool collect() = 0;
};

// Thrown by `advance` when a peer's message cannot be used.
struct BadMessage : std::exception {
  enum class Kind : uint8_t { other_call, other_count, other_memory, withdrawn };

  BadMessage(Kind what, int from, size_t sent = 0, size_t expected = 0)
      : kind(what), peer(from), sent_count(sent), expected_count(expected) {}

  Kind kind;
  int peer;
  size_t sent_count;
  size_t expected_count;
};

// After this time, an advance returns at the next step that has to wait. The lane looks for
// failures, interrupts and deadlines only between advances.
inline constexpr double longest_advance_seconds = 10e-3;

// An executor never blocks. It is a cursor into one call, so any thread can pick it up.
class Executor {
 public:
  virtual ~Executor() = default;

  // The operation must stay until the executor is done with it.
  virtual void start(const Operation& operation, uint64_t signature) = 0;
  // Goes as far as it can. Returns true when the call is done, and no peer needs the caller's
  // buffers any more. A `backoff` says that a caller is waiting, and that the call has just begun
  // or moved. The executor may then spin for a moment, and use more threads.
  virtual bool advance(Backoff* backoff) = 0;

  // These describe an `advance` that returned false.

  // Whether it did anything, or has come to wait for something else.
  [[nodiscard]] bool moved() const { return moved_; }
  [[nodiscard]] virtual LinkId awaited_link() const = 0;
  [[nodiscard]] virtual bool awaits_message(LinkId link) const = 0;
  // A link whose peer is gone, and without which the call cannot go on.
  virtual std::optional<LinkId> find_lost_link() = 0;

  // Asked before a peer counts as lost. A kernel may have gone on since it last said that it waits,
  // so its executor says no until the kernel has looked again.
  virtual bool confirms_wait() { return true; }

  // The rest matters only for an executor that survives losses.

  // Returns whether the call can go on without the peer.
  virtual bool survive_loss(int /*peer*/, bool /*is_silent*/) { return false; }
  // Empty unless the call waits for these ranks to agree on who is lost.
  [[nodiscard]] virtual std::vector<int> agreeing_ranks() const { return {}; }
  // The ranks that took part in the last call, or null for all. Any thread may ask.
  [[nodiscard]] virtual Mask active() const { return nullptr; }
  // A failure of the last call that leaves the communicator usable.
  [[nodiscard]] const std::optional<Failure>& failure() const { return failure_; }

 protected:
  bool moved_ = false;
  std::optional<Failure> failure_;
};

// Makes an executor for calls in which `ranks` take part.
using ExecutorFactory =
    std::function<std::unique_ptr<Executor>(PeerLinks& links, std::vector<int> ranks)>;

}  // namespace tutti
