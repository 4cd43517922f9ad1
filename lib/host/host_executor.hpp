// Runs this rank's plan for one collective, tile by tile, in the order that algorithms/plan.hpp
// defines. It is a cursor: it goes as far as it can without waiting, and says what stopped it.
#pragma once

#include <optional>

#include "lib/host/prepared_call.hpp"
#include "lib/os/backoff.hpp"

namespace tutti {

// What the executor is waiting for.
struct Need {
  enum class Kind : uint8_t { link, message, room, reading };

  Kind kind = Kind::link;
  int peer = -1;

  bool operator==(const Need&) const = default;
};

// A peer's message cannot be used.
struct BadMessage : std::exception {
  enum class Kind : uint8_t { other_call, other_count, withdrawn };

  BadMessage(Kind what, int from, size_t sent = 0, size_t expected = 0)
      : kind(what), peer(from), sent_count(sent), expected_count(expected) {}

  Kind kind;
  int peer;
  size_t sent_count;
  size_t expected_count;
};

class Executor {
 public:
  explicit Executor(PeerLinks& links) : links_(links) {}

  // The operation and the recipe must stay until the executor is done.
  void start(const Operation& operation, const PreparedCall& prepared, uint64_t signature) {
    operation_ = &operation;
    prepared_ = &prepared;
    call_signature_ = signature_ = signature;
    bases_[size_t(Place::input)] = reinterpret_cast<uintptr_t>(operation.in);
    bases_[size_t(Place::output)] = reinterpret_cast<uintptr_t>(operation.out);
    step_ = 0;
    need_ = {};
    is_single_tile_ = prepared.is_single_tile && !operation.factor;
    lending_ = prepared.brief_lending;
    if (!is_single_tile_ || prepared.bound_plan->plan.scratch_slots > 0) lay_out();
  }

  // Returns true when it is done, and no peer needs the caller's buffers any more. With a
  // `backoff`, it gives a message that is missing a moment to come.
  bool advance(Backoff* backoff);

  // After an `advance` that was not the last.

  // Whether it did anything, or has come to wait for something else.
  [[nodiscard]] bool moved() const { return moved_; }
  [[nodiscard]] Need need() const { return need_; }
  // The peer that is awaited.
  [[nodiscard]] int awaited_peer() const;
  // A peer that is gone, and without which the current step cannot be done.
  std::optional<int> find_lost_peer();

 private:
  void lay_out();
  bool bind();
  bool run_cues();
  bool run_tiles();
  bool stall(Need need);
  const StepPeer* flush();

  // A brief call has one piece in each step and no factor, and its code is compiled for that.
  template <size_t Extent>
  bool perform(BoundStep& action, std::span<const Segment, Extent> segments, size_t count);
  template <size_t Extent>
  void produce(std::byte* out, const Segment& segment, BoundStep& action);
  [[noreturn]] void reject(const Message& arrived, int peer) const;
  bool fetch(BoundStep& action, std::byte* target);
  void send(std::span<const StepPeer> sends, std::span<const std::byte> bytes, Place from);

  [[nodiscard]] std::byte* address(const Segment& segment, Place place) const {
    return reinterpret_cast<std::byte*>(bases_[size_t(place)] + segment.offsets[size_t(place)]);
  }

  PeerLinks& links_;

  // Of the call.
  const Operation* operation_ = nullptr;
  const PreparedCall* prepared_ = nullptr;
  std::array<uintptr_t, 3> bases_{};  // By Place.
  uint64_t call_signature_ = 0;
  bool is_single_tile_ = false;
  Lending lending_ = Lending::copy;
  Tiling tiling_;

  // The cursor.
  size_t iteration_ = 0;
  size_t step_ = 0;
  Backoff* backoff_ = nullptr;
  bool moved_ = false;
  Need need_;

  // Of the current step.
  uint64_t signature_ = 0;
  bool is_cut_ = false;
  std::vector<Segment> segments_;
  size_t count_ = 0;

  std::vector<std::byte> scratch_;
  std::vector<std::byte> scaled_;  // A piece of the input times the factor.
};

}  // namespace tutti
