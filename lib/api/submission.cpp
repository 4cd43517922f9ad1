#include "lib/api/submission.hpp"

#include <cstring>

#include "lib/api/widen.hpp"
#include "lib/reduce/reduce.hpp"

namespace tutti {
namespace {

Failure factor_does_not_apply() {
  return {TUTTI_UNSUPPORTED, "a factor applies only to a sum or a mean of floats"};
}

Failure scalar_does_not_apply() {
  return {TUTTI_UNSUPPORTED, "a scalar applies only to a sum of real floats or integers"};
}

}  // namespace

void Submission::read(const tutti_options& given) {
  const tutti_options options = widen(given, "options");
  if (!(options.timeout >= 0)) refuse("timeout is {}, but must be 0 or more", options.timeout);
  if (options.timeout > 0) timeout_ = options.timeout;

  if (options.label != nullptr)
    label_ = {options.label, strnlen(options.label, TUTTI_LABEL_MAX + 1)};
  if (label_.size() > TUTTI_LABEL_MAX) refuse("label is longer than {} bytes", TUTTI_LABEL_MAX);

  if ((options.flags & ~(TUTTI_USE_FACTOR | TUTTI_TIMEOUT_FROM_WAIT | TUTTI_WAIT_IN_KERNEL)) != 0)
    refuse("flags has unknown bits: {:#x}", options.flags);
  if ((options.flags & TUTTI_USE_FACTOR) != 0) factor_ = options.factor;
  timeout_from_wait_ = (options.flags & TUTTI_TIMEOUT_FROM_WAIT) != 0;
  waits_in_kernel_ = (options.flags & TUTTI_WAIT_IN_KERNEL) != 0;

  if (options.memory == TUTTI_MEMORY_CUDA) {
    stream_ = options.stream;
  } else if (options.memory != TUTTI_MEMORY_HOST) {
    refuse("memory is {}, which is no tutti_memory", int(options.memory));
  }

  if (options.reserved != 0) refuse("reserved is {}, but must be 0", options.reserved);
  if (options.scalar != nullptr) read_scalar(options);

  mask_ = options.active;
  if (mask_ != nullptr && !stream_) {
    throw Failure(TUTTI_UNSUPPORTED,
                  "active is for CUDA memory; on host memory use tutti_work_active");
  }

  batch_ = options.batch;
  blocks_ = blocks_ && batch_ == nullptr && !stream_;
  if (batch_ == nullptr) return;
  if (work_ != nullptr) refuse("work must be null in a batch, which has one handle for all");
  if (&batch_->draft->communicator() != &comm_) refuse("batch belongs to another communicator");
}

void Submission::read_scalar(const tutti_options& options) {
  if (factor_) refuse("options has both a factor and a scalar");
  if (options.scalar_memory == TUTTI_MEMORY_HOST) {
    host_scalar_ = options.scalar;
    factor_.emplace(Factor::Form::element, 0);
  } else if (options.scalar_memory != TUTTI_MEMORY_CUDA) {
    refuse("scalar_memory is {}, which is no tutti_memory", int(options.scalar_memory));
  } else if (!stream_) {
    refuse("scalar lies in CUDA memory, but the buffers do not");
  } else {
    factor_.emplace(Factor::Form::address, reinterpret_cast<uintptr_t>(options.scalar));
  }
}

Factor Submission::factor_for(const Call& call) const {
  Factor factor = *factor_;
  const bool sums = reduces(call.collective) && call.op == TUTTI_SUM;
  if (factor.form == Factor::Form::real) {
    const bool adds = sums || (reduces(call.collective) && call.op == TUTTI_AVG);
    if (!adds || !types[call.dtype].floating) throw factor_does_not_apply();
  } else if (!sums || call.dtype == TUTTI_BOOL || call.dtype >= TUTTI_COMPLEX64) {
    throw scalar_does_not_apply();
  }
  if (host_scalar_ != nullptr) std::memcpy(&factor.bits, host_scalar_, types[call.dtype].size);
  return factor;
}

void Submission::add_to_work(const auto& part, bool on_device) const {
  void* const stream = on_device ? *stream_ : nullptr;
  WorkHandle alone = batch_ == nullptr ? comm_.new_work() : nullptr;
  Work& work = alone ? *alone : *batch_->draft;
  const bool is_first = work.operations().empty() && work.transfers().empty();
  if (!is_first && (work.is_on_device() != on_device || batch_->stream != stream)) {
    refuse("the operations of a batch must have one kind of memory and one stream");
  }
  work.add(part);
  if (on_device) work.put_on_device();
  if (alone) return launch(std::move(alone), stream, work_);
  batch_->stream = stream;
}

void Submission::defer(Operation& operation) const { add_to_work(operation, stream_.has_value()); }

void Submission::submit(Transfer transfer) const {
  if (factor_)
    throw factor_->form == Factor::Form::real ? factor_does_not_apply() : scalar_does_not_apply();
  if (mask_ != nullptr) throw Failure(TUTTI_UNSUPPORTED, "active applies only to a collective");
  transfer.timeout = timeout_;
  transfer.timeout_from_wait = timeout_from_wait_ && !stream_;
  transfer.waits_in_kernel = waits_in_kernel_;
  transfer.label = label_;
  // A probe has no buffer, and answers to the host.
  add_to_work(transfer, stream_ && transfer.kind != Transfer::Kind::probe);
}

void check_op(tutti_dtype dtype, tutti_op op) {
  if (static_cast<unsigned>(op) >= op_names.size())
    refuse("op is {}, which is no tutti_op", int(op));
  if (!can_reduce(dtype, op)) {
    throw Failure(TUTTI_UNSUPPORTED,
                  fmt::format("{} has no meaning for {}", op_names[op], types[dtype].name));
  }
}

}  // namespace tutti
