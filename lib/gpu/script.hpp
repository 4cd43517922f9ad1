// Turns one call's moves and meetings into as few launches as it can, and puts them on a stream.
// The moves between two meetings, reports or waits may run in any order.
#pragma once

#include "lib/gpu/loans.hpp"

namespace tutti::device {

class Script {
 public:
  // `blank` is the circle's, with the call filled in.
  Script(Circle& circle, Loans& loans, cuda::Stream stream, const cuda::Launch& blank);

  [[nodiscard]] const Circle& circle() const { return circle_; }
  // Ranks are the circle's.
  [[nodiscard]] int me() const { return circle_.index(); }
  [[nodiscard]] int size() const { return circle_.size(); }
  [[nodiscard]] uint8_t everybody() const { return (1 << size()) - 1; }
  [[nodiscard]] uint64_t slot_bytes() const { return next_.slot_bytes; }
  // A call that lends must end with a meeting.
  std::optional<Loan> lend(Extent bytes) { return loans_.lend(bytes, next_.ticket); }

  void add(const cuda::Move& move);
  // Between two places of this rank's, of any size. `scales` applies the call's factor.
  void copy(Address to, Extent from, bool scales = false);
  // Has a piece ready for `to` after the next meeting. If that is this rank, it is for everybody.
  void offer(Extent piece, int to, const std::optional<Loan>& loan, bool scales);
  // Says at the next meeting that the peer finds a piece at this rank's address `at`.
  void point_to(Address at, int to, const Loan& loan);
  // Takes what a peer offered before the last meeting.
  void take(Extent piece, int from, cuda::Audience audience);
  // For every meeting, in a pairwise call.
  void set_counts(int peer, uint64_t sent, uint64_t expected);
  void meet(uint8_t ranks);

  // Sets a word of this rank's seat, once all before has been done.
  void report(const uint64_t& word, uint64_t value);
  // Holds the stream until the host has raised such a word to `value`.
  void wait(const uint64_t& word, uint64_t value);

 private:
  void flush();
  void launch(const cuda::Launch& launch);
  void begin_launch();

  Circle& circle_;
  Loans& loans_;
  cuda::Stream stream_;
  // A launch that ends in a meeting is held back, in case all that follows fits in behind it.
  std::optional<cuda::Launch> held_;
  cuda::Launch next_;
  cuda::Meeting meeting_;
};

}  // namespace tutti::device
