// The arguments that all operations have, and the way from a checked operation to its lane.
#pragma once

#include "lib/api/handles.hpp"
#include "lib/reduce/types.hpp"

namespace tutti {

class Submission {
 public:
  Submission(tutti_comm* comm, const tutti_options* options, tutti_work** work)
      : comm_(communicator_of(comm)),
        work_(work),
        timeout_(comm_.timeout()),
        blocks_(work == nullptr) {
    if (work != nullptr) *work = nullptr;
    if (options != nullptr) read(*options);
  }

  [[nodiscard]] int rank() const { return comm_.rank(); }
  [[nodiscard]] int size() const { return comm_.size(); }
  [[nodiscard]] bool blocks() const { return blocks_; }

  int check_rank(int value, const char* name) const {
    if (value < 0 || value >= size()) {
      refuse("{} is {}, but the ranks are 0 to {}", name, value, size() - 1);
    }
    return value;
  }

  // Every field is given, since g++ would otherwise clear the whole with a slow string instruction.
  [[nodiscard]] Operation operation_for(const Call& call, std::byte* in = nullptr,
                                        std::byte* out = nullptr) const {
    return {call, in, out, {}, {}, false, {}, timeout_, label_, comm_.gpu_calls(), mask_};
  }
  void submit(Operation& operation) const {
    if (!label_.empty()) operation.call.detail = mix(operation.call.detail, label_);
    if (factor_) operation.factor = factor_for(operation.call);
    blocks() ? comm_.run(operation) : defer(operation);
  }
  void submit(Transfer transfer) const;

 private:
  void read(const tutti_options& given);
  void read_scalar(const tutti_options& options);
  [[nodiscard]] Factor factor_for(const Call& call) const;
  void defer(Operation& operation) const;
  void add_to_work(const auto& part, bool on_device) const;

  Communicator& comm_;
  tutti_work** work_;
  double timeout_;
  bool blocks_;
  bool timeout_from_wait_ = false;
  bool waits_in_kernel_ = false;
  std::string_view label_;
  std::optional<Factor> factor_;  // A scalar on the host is not read before its type is known.
  const void* host_scalar_ = nullptr;
  tutti_batch* batch_ = nullptr;
  int32_t* mask_ = nullptr;
  std::optional<void*> stream_;  // With CUDA memory.
};

inline size_t element_size(tutti_dtype dtype) {
  if (static_cast<unsigned>(dtype) >= types.size()) {
    refuse("dtype is {}, which is no tutti_dtype", int(dtype));
  }
  return types[dtype].size;
}

// The size of `count` elements, or of as many groups of them.
inline size_t bytes_in(size_t count, size_t each, const char* name) {
  ptrdiff_t bytes = 0;
  if (__builtin_mul_overflow(count, each, &bytes)) {
    refuse("{} is {}, which is more than memory can hold", name, count);
  }
  return bytes;
}

inline std::byte* check_buffer(const void* data, size_t bytes, const char* name) {
  if (data == nullptr && bytes > 0) refuse("{} is null, but must hold {} bytes", name, bytes);
  return static_cast<std::byte*>(const_cast<void*>(data));
}

void check_op(tutti_dtype dtype, tutti_op op);

// The parts of a Call that are single arguments.
inline Call call_of(Collective collective, tutti_dtype dtype, tutti_op op, int root) {
  if (op != TUTTI_SUM) check_op(dtype, op);
  return {.collective = collective, .dtype = uint8_t(dtype), .op = uint8_t(op), .root = root};
}

}  // namespace tutti
