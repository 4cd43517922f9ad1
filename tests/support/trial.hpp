// Makes any collective on seeded inputs, and checks the outcome against the scalar reference. Each
// rank derives every rank's input from the seed, so the check needs no communication.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tests/support/buffer.hpp"
#include "tests/support/job.hpp"

namespace tutti::testing {

enum class Operation {
  allreduce,
  reduce,
  broadcast,
  barrier,
  reduce_scatter,
  allgather,
  alltoall,
  gather,
  scatter,
  reduce_scatterv,
  allgatherv,
  alltoallv,
  gatherv,
  scatterv,
};

extern const std::vector<Operation> all_operations;
extern const std::vector<tutti_dtype> all_dtypes;
extern const std::vector<tutti_op> all_ops;

bool reduces(Operation operation);

// The arguments that are the same on all ranks.
struct Call {
  Operation operation = Operation::allreduce;
  size_t count = 1;  // in a v collective, the largest count that a block may have
  tutti_dtype dtype = TUTTI_FLOAT32;
  tutti_op op = TUTTI_SUM;
  int root = 0;
  uint64_t seed = 0;
  // If true, the inputs are floats whose sum depends on the order. Otherwise any order gives the
  // same bits.
  bool rounding = false;
  // If true, each rank has its own factor. Cannot be combined with `rounding`.
  bool factors = false;
  // If set, this replaces the seeded data. The values that it returns repeat through the rank's
  // input.
  std::function<std::vector<double>(int rank)> values;
  double tolerance = 0;  // relative; zero asks for the reference's bits
};

// Where a rank's buffers lie. Ranks may differ in this.
struct Placement {
  bool in_place = false;
  Memory in = Memory::heap;
  Memory out = Memory::heap;
  size_t skew = 0;
};

std::string describe(const Call& call, const Placement& placement);

// One rank's buffers for one call.
class Trial {
 public:
  Trial(tutti_comm* comm, Call call, const Placement& placement = {});

  // `relocate` maps each buffer's address to the one that tutti gets, such as that of a copy on a
  // GPU.
  tutti_status post(tutti_work** work = nullptr, tutti_options options = {},
                    const std::function<void*(void*)>& relocate = std::identity()) const;
  const std::vector<Buffer>& buffers() const { return buffers_; }
  // Checks that the outputs are right, the inputs unchanged, and the guard bytes intact. `active`,
  // if given, has a 1 for each rank that took part.
  void verify(std::span<const int32_t> active = {}) const;
  // Checks only the inputs and the guard bytes, since a failed call leaves its outputs undefined.
  void verify_surroundings() const;
  // For a failed call on CUDA memory: all bits of the outputs are set, but for what the rank only
  // passes to itself.
  void verify_poisoned() const;
  // Overwrites the buffers, as their owner may once the call has ended.
  void spoil() const;
  // The first output block, or nothing on a rank that has none.
  std::span<const std::byte> output() const;

 private:
  using Blocks = std::vector<std::span<std::byte>>;

  std::string context() const;
  size_t block_size(int from, int to) const;
  Blocks allocate(const std::vector<size_t>& sizes, Memory memory);
  double factor(int rank) const;
  Bytes input(int from, int to) const;
  Bytes expected(int block, std::span<const int32_t> active) const;

  tutti_comm* comm_;
  int rank_;
  int size_;
  Call call_;
  Placement placement_;
  std::vector<Buffer> buffers_;
  Blocks ins_, outs_;
};

// Makes a blocking call on `comm`, which defaults to the rank's own, and verifies it.
void check(const Rank& me, const Call& call, const Placement& placement = {},
           tutti_comm* comm = nullptr);

// Waits for the work, releases it, and returns its status.
tutti_status finish(tutti_work* work);

// One job for each way that ranks connect: shared memory, TCP, both at once, and threads. If the
// variable TRANSPORT_UNDER_TEST names a module, the only job uses that module.
std::vector<JobOptions> on_each_transport(int size, const Settings& settings = {});
// The jobs of on_each_transport, once for `auto` and once for each named algorithm.
std::vector<JobOptions> with_each_algorithm(int size);

}  // namespace tutti::testing
