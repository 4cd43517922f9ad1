// Turns "send these blocks" and "add what that rank sends" into a plan. The builder knows where the
// current value of each block lies and how many ranks it sums, so an algorithm names no place, no
// scratch slot and no partial flag.
#pragma once

#include <span>
#include <vector>

#include "algorithms/plan.hpp"

namespace tutti::algorithms {

using Blocks = std::span<const int>;

// What `rank` brings to a reduction: a sum of the inputs of `terms` ranks.
struct Addend {
  int rank = 0;
  int terms = 1;
};

// An operation on no blocks does nothing.
class Builder {
 public:
  Builder(Collective collective, const Shape& shape, int size, int rank, int root);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int root() const { return root_; }
  // This rank's current value. The builder counts its terms.
  [[nodiscard]] Addend own() const { return {rank_}; }

  // Reserves room for the steps, which only saves time in building a long plan.
  void reserve(size_t steps);

  // Merges into the previous step if that has the same blocks, so that they are staged once and a
  // value that is only passed on is never stored.
  void send(Blocks blocks, int peer);
  // Receives the blocks' final value.
  void receive(Blocks blocks, int peer);
  void reduce(Blocks blocks, const std::vector<Addend>& addends);
  // Copies to the output those blocks that belong there. `finish` does so for all the rest.
  void keep(Blocks blocks);
  // For an algorithm in which a block's number does not identify its contents.
  void move(Blocks blocks, Operand source, Operand destination);

  // A step at a later stage works on an earlier tile. Only differences count, and all the messages
  // on one link must be received the same number of stages after they were sent.
  void set_stage(int stage) { stage_ = stage; }
  void next_stage() { ++stage_; }
  // Alternates the steps of this stage with those of earlier ones. No step may follow, and neither
  // part may use scratch.
  void interleave_stages();

  Plan finish() &&;

 private:
  struct Value {
    Place place = Place::input;
    int terms = 1;
    bool input_sent = false;
    bool input_added = false;
  };

  [[nodiscard]] bool belongs_in_output(int block) const;
  [[nodiscard]] Operand operand(Place place, int terms, int peer = -1) const;
  Operand locate(Blocks blocks);
  void store(Blocks blocks, std::span<const Operand> sources, int terms);
  void append(Blocks blocks, std::span<const Operand> sources, Operand destination);
  void drop_unread_scratch();
  void assign_scratch();
  void count_stages();

  Collective collective_;
  int size_;
  int rank_;
  int root_;
  int stage_ = 0;
  std::vector<Value> values_;
  std::vector<Operand> sources_;  // Kept between reductions for its capacity.
  Plan plan_;
};

}  // namespace tutti::algorithms
