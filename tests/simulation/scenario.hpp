// One collective call of a simulated job: what the ranks agree on, and each rank's buffers for it.
#pragma once

#include "lib/engine/operation.hpp"
#include "tests/simulation/pattern.hpp"

namespace tutti::simulation {

struct Group {
  int size = 0;              // Of the communicator.
  std::vector<int> members;  // The ranks that are not lost, in order.
  bool reproducible = false;
  bool narrow_partials = false;
};

class Scenario {
 public:
  // A barrier.
  explicit Scenario(const Group& group) : group_(&group) {}
  // Any call. No buffer has more than about `most_bytes`.
  static Scenario random(World& world, const Group& group, size_t most_bytes);
  // A call that is large enough for streaming stores, yet moves as little as may be.
  static Scenario streaming(World& world, const Group& group);
  // An allreduce that may fuse with `before`.
  static Scenario fusable(World& world, const Group& group, const Scenario* before);
  // The same call on other data.
  [[nodiscard]] Scenario repeated(World& world) const;
  // What `rank` calls by mistake. Its peers must not take that for this call.
  [[nodiscard]] Scenario mistaken(World& world, int rank) const;

  [[nodiscard]] const Call& call() const { return call_; }

 private:
  friend class Buffers;

  void choose_type(Dice& dice);
  void choose_counts(World& world, size_t most);
  void sum_up_counts();
  void choose_data(World& world);

  [[nodiscard]] int blocks() const;
  [[nodiscard]] bool reads(int rank, int block) const;
  [[nodiscard]] bool writes(int rank, int block) const;
  // These name a block by its sender and its receiver.
  [[nodiscard]] size_t count(int from, int to) const;
  [[nodiscard]] Pattern input(int from, int to) const;
  // Nothing for a block that the executor leaves alone, since it is a lost rank's.
  [[nodiscard]] std::optional<Pattern> output(int rank, int block) const;
  [[nodiscard]] size_t phase(int block) const;

  const Group* group_;
  Call call_;
  std::vector<size_t> counts_;  // In an uneven form: by block, or in alltoall by sender and block.
  uint64_t key_ = 0;
  // Of a reduction: each rank's factor, one period of its input, and one of the result.
  std::vector<std::optional<double>> factors_;
  std::vector<std::vector<std::byte>> inputs_;
  std::vector<std::byte> result_;
};

// One rank's memory for one call, laid out at random, with guard bytes around each buffer.
class Buffers {
 public:
  Buffers(World& world, const Scenario& scenario, int rank);
  Buffers(const Buffers&) = delete;
  Buffers& operator=(const Buffers&) = delete;

  // As the C ABI would make it.
  [[nodiscard]] const Operation& operation() const { return operation_; }
  // The guards and the inputs are unchanged, and after a success the outputs are right.
  void verify(bool succeeded) const;

 private:
  struct Extent {
    size_t offset = 0;
    size_t size = 0;
    bool exists = false;
  };

  void lay_out(World& world);
  void describe_operation(World& world);
  [[nodiscard]] bool is_in_place(size_t block) const;
  [[nodiscard]] Pattern input(int block) const;
  [[nodiscard]] std::span<std::byte> bytes(const Extent& extent) const {
    return {memory_.get() + extent.offset, extent.size};
  }

  const Scenario& scenario_;
  const int rank_;
  std::vector<Extent> ins_;  // By block, as is the next.
  std::vector<Extent> outs_;
  std::vector<Extent> guards_;
  std::unique_ptr<std::byte[]> memory_;
  std::vector<Block> blocks_;
  Operation operation_;
};

}  // namespace tutti::simulation
