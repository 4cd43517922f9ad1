// One rank of a perf program: its buffers, its calls, and the check of their results.
#pragma once

#include <memory>

#include "perf/gpu.hpp"
#include "perf/job.hpp"

namespace tutti::perf {

// No method waits for a peer's call unless it says so, so one thread can drive several ranks.
class Rank {
 public:
  Rank(const Operation& operation, const Flags& flags, tutti_comm* comm, int gpu_ordinal);

  size_t buffer_bytes() const { return buffer_bytes_; }
  const Gpu& gpu() const { return *gpu_; }

  void choose_data(const Type& type, const Operator& op);
  // Lays out the calls of one iteration. `bytes` is the size of the larger buffer.
  void prepare(int root, size_t count, size_t bytes, bool in_place);
  // Writes new inputs, and outputs that are wrong.
  void fill();
  // The rank's stream must have drained.
  size_t count_wrong();

  // Makes this call of the iteration. On host memory it waits for the peers, unless --async is on.
  void post(size_t index) {
    tutti_work** handle = flags_.async ? &work_ : nullptr;
    const Call& call = (gpu_ ? gpu_calls_ : calls_)[index];
    if (!batch_) return check(operation_.call(call, gpu_ ? &options_ : nullptr, handle));
    check(operation_.call(call, &options_, nullptr));
    if (!flags_.batch || index + 1 == calls_.size()) check(tutti_batch_post(batch_.get(), handle));
  }
  // These two wait for the peers: the first for the call with a handle, the second for the stream.
  void wait();
  void drain() const;

 private:
  using Buffer = std::unique_ptr<std::byte, void (*)(void*)>;

  // A rank's input, and its expected output.
  struct Data {
    Type type;
    tutti_op op;
    Pattern input, output;
  };

  static Buffer allocate(size_t bytes, bool mapped);
  size_t first_element(size_t call, int rank) const;

  const Operation& operation_;
  const Flags& flags_;
  tutti_comm* const comm_;
  const int rank_, ranks_;
  size_t buffer_bytes_ = 0, used_bytes_ = 0;
  // With a GPU too, inputs are generated and results are checked in these.
  Buffer in_{nullptr, std::free}, out_{nullptr, std::free};
  std::optional<Gpu> gpu_;
  std::byte *gpu_in_ = nullptr, *gpu_out_ = nullptr;
  std::unique_ptr<tutti_batch, decltype(&tutti_batch_destroy)> batch_{nullptr, tutti_batch_destroy};
  tutti_options options_{.struct_size = sizeof(tutti_options)};
  tutti_work* work_ = nullptr;
  std::optional<Data> data_;
  Layout layout_;
  std::vector<Call> calls_, gpu_calls_;
  size_t fills_ = 0;
};

}  // namespace tutti::perf
