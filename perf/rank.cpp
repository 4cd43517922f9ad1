#include "perf/rank.hpp"

#include <fmt/core.h>

#include <cstring>
#include <utility>

namespace tutti::perf {
namespace {

constexpr size_t page = 4096, cache_line = 64, widest_element = 16;

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

}  // namespace

Rank::Buffer Rank::allocate(size_t bytes, bool mapped) {
  void* memory = nullptr;
  if (mapped) {
    check(tutti_mem_alloc(bytes, &memory));
  } else if (memory = std::aligned_alloc(page, bytes); memory == nullptr) {
    throw std::runtime_error(fmt::format("cannot allocate a buffer of {} bytes", bytes));
  }
  std::memset(memory, 1, bytes);  // makes every page resident, and this rank's own
  const auto free_mapped = [](void* address) { tutti_mem_free(address); };
  return {static_cast<std::byte*>(memory), mapped ? +free_mapped : std::free};
}

Rank::Rank(const Operation& operation, const Flags& flags, tutti_comm* comm, int gpu_ordinal)
    : operation_(operation),
      flags_(flags),
      comm_(comm),
      rank_(tutti_comm_rank(comm)),
      ranks_(tutti_comm_size(comm)) {
  const size_t stride = round_up(flags.sizes.back(), cache_line);
  const size_t shift = flags.unalign * widest_element;
  if (stride > (SIZE_MAX - page - shift) / flags.operations_per_iteration)
    throw std::runtime_error("the buffers are too large");
  buffer_bytes_ = round_up(shift + stride * flags.operations_per_iteration + 1, page);
  in_ = allocate(buffer_bytes_, flags.mapped);
  out_ = allocate(buffer_bytes_, flags.mapped);
  if (flags.gpus > 0) {
    gpu_.emplace(gpu_ordinal);
    options_.memory = TUTTI_MEMORY_CUDA;
    options_.stream = gpu_->stream();
    gpu_in_ = gpu_->allocate(buffer_bytes_);
    gpu_out_ = gpu_->allocate(buffer_bytes_);
    for (std::byte* buffer : {gpu_in_, gpu_out_}) {
      if (flags.mapped) check(tutti_mem_register(buffer, buffer_bytes_, TUTTI_MEMORY_CUDA));
    }
  }
  if (flags.batch || operation.needs_batch) {
    check(tutti_batch_create(comm, &options_.batch));
    batch_.reset(options_.batch);
  }
}

void Rank::choose_data(const Type& type, const Operator& op) {
  data_ = operation_.reduces
              ? Data{type, op.op, Pattern::input(type, op.op, rank_, ranks_),
                     Pattern::result(type, op.op, ranks_)}
              : Data{type, op.op, Pattern::arbitrary(type), Pattern::arbitrary(type)};
}

void Rank::prepare(int root, size_t count, size_t bytes, bool in_place) {
  const CallShape shape{rank_, ranks_, root, count};
  layout_ = operation_.layout(shape);
  const size_t width = data_->type.bytes, stride = round_up(bytes, cache_line);
  const auto call_on = [&](std::byte* in, std::byte* out) {
    Call call{comm_, shape, data_->type.dtype, data_->op, in, out};
    if (in_place) {
      call.in = call.out + layout_.in_offset * width;
      call.out += layout_.out_offset * width;
    }
    for (const Block& block : layout_.output) {
      call.counts.push_back(block.count);
      call.outs.push_back(call.out + block.offset * width);
      call.ins.push_back(call.in + block.offset * width);
    }
    return call;
  };
  calls_.clear();
  gpu_calls_.clear();
  const size_t shift = flags_.unalign * width;
  used_bytes_ = shift + flags_.operations_per_iteration * stride;
  for (size_t i = 0; i < flags_.operations_per_iteration; ++i) {
    const size_t offset = shift + i * stride;
    calls_.push_back(call_on(in_.get() + offset, out_.get() + offset));
    if (gpu_) gpu_calls_.push_back(call_on(gpu_in_ + offset, gpu_out_ + offset));
  }
}

// The offset of a call's input in the pattern. The offset changes with each fill, so stale data
// from an earlier call fails the check. If the operation only copies, it also differs by rank.
size_t Rank::first_element(size_t call, int rank) const {
  return 101 * (fills_ * flags_.operations_per_iteration + call) +
         (operation_.reduces ? 0 : 1237 * size_t(rank));
}

void Rank::fill() {
  ++fills_;
  const size_t width = data_->type.bytes;
  for (size_t i = 0; i < calls_.size(); ++i) {
    for (const Block& block : layout_.output) {
      data_->output.fill_with_wrong({calls_[i].out + block.offset * width, block.count * width},
                                    first_element(i, block.source) + block.source_offset);
    }
    data_->input.fill({calls_[i].in, layout_.in_count * width}, first_element(i, rank_));
  }
  if (!gpu_) return;
  gpu_->upload(gpu_in_, {in_.get(), used_bytes_});
  gpu_->upload(gpu_out_, {out_.get(), used_bytes_});
}

size_t Rank::count_wrong() {
  if (gpu_) gpu_->download({out_.get(), used_bytes_}, gpu_out_);
  const size_t width = data_->type.bytes;
  size_t wrong = 0;
  for (size_t i = 0; i < calls_.size(); ++i) {
    for (const Block& block : layout_.output) {
      wrong +=
          data_->output.count_wrong({calls_[i].out + block.offset * width, block.count * width},
                                    first_element(i, block.source) + block.source_offset);
    }
  }
  return wrong;
}

void Rank::wait() {
  if (work_ == nullptr) return;
  const tutti_status status = tutti_work_wait(work_);
  tutti_work_release(std::exchange(work_, nullptr));
  check(status);
}

void Rank::drain() const {
  if (!gpu_) return;
  gpu_->synchronize();
  check(tutti_comm_status(comm_));
}

}  // namespace tutti::perf
