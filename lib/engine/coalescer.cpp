#include "lib/engine/coalescer.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "lib/reduce/reduce.hpp"
#include "lib/reduce/types.hpp"

namespace tutti {
namespace {

// Above this, two more copies cost more than a message of its own.
constexpr size_t max_part_bytes = 32 << 10;
constexpr size_t max_merged_bytes = 512 << 10;

size_t bytes_of(const Call& call) { return call.count * types[call.dtype].size; }

size_t count_parts(std::span<const Operation> operations) {
  const Call& first = operations.front().call;
  size_t bytes = 0;
  const auto end = std::ranges::find_if_not(operations, [&](const Operation& operation) {
    const Call& call = operation.call;
    bytes += bytes_of(call);
    return call.collective == Collective::allreduce && call.dtype == first.dtype &&
           call.op == first.op && bytes_of(call) <= max_part_bytes && bytes <= max_merged_bytes;
  });
  return std::max<size_t>(1, end - operations.begin());
}

}  // namespace

const Operation& Coalescer::begin(std::span<const Operation> operations) {
  parts_ = operations.size() == 1 ? operations : operations.first(count_parts(operations));
  if (parts_.size() == 1) return parts_.front();

  Call call = parts_.front().call;
  call.count = call.detail = 0;
  double timeout = parts_.front().timeout;
  for (const Operation& part : parts_) {
    call.count += part.call.count;
    call.detail = mix(call.detail, part.call.hash());
    timeout = std::min(timeout, part.timeout);
  }
  if (buffer_.size() < bytes_of(call)) buffer_.resize(bytes_of(call));
  std::byte* next = buffer_.data();
  for (const Operation& part : parts_) {
    if (part.factor) {
      scale(next, part.in, part.call.count, tutti_dtype(call.dtype), *part.factor);
    } else {
      std::copy_n(part.in, bytes_of(part.call), next);
    }
    next += bytes_of(part.call);
  }

  label_.clear();
  fmt::format_to(std::back_inserter(label_), "{} of a batch", parts_.size());
  return merged_ = {.call = call,
                    .in = buffer_.data(),
                    .out = buffer_.data(),
                    .in_place = true,
                    .timeout = timeout,
                    .label = label_,
                    .gpu_calls = parts_.front().gpu_calls};
}

size_t Coalescer::end() {
  if (parts_.size() == 1) return 1;
  const std::byte* next = buffer_.data();
  for (const Operation& part : parts_) {
    std::copy_n(next, bytes_of(part.call), part.out);
    next += bytes_of(part.call);
  }
  return parts_.size();
}

}  // namespace tutti
