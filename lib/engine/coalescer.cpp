#include "lib/engine/coalescer.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "lib/reduce/reduce.hpp"
#include "lib/reduce/types.hpp"

namespace tutti {
namespace {

// Above this, two more copies cost more than a message of its own.
constexpr size_t max_member_bytes = 32 << 10;
constexpr size_t max_fused_bytes = 512 << 10;

size_t bytes_of(const Call& call) { return call.count * types[call.dtype].size; }

size_t count_members(std::span<const Operation> operations) {
  const Call& first = operations.front().call;
  size_t bytes = 0;
  const auto end = std::ranges::find_if_not(operations, [&](const Operation& operation) {
    const Call& call = operation.call;
    bytes += bytes_of(call);
    return call.collective == Collective::allreduce && call.dtype == first.dtype &&
           call.op == first.op && bytes_of(call) <= max_member_bytes && bytes <= max_fused_bytes;
  });
  return std::max<size_t>(1, end - operations.begin());
}

}  // namespace

const Operation& Coalescer::begin(std::span<const Operation> operations) {
  members_ = operations.first(count_members(operations));
  if (members_.size() == 1) return members_.front();

  Call call = members_.front().call;
  call.count = call.detail = 0;
  double timeout = members_.front().timeout;
  for (const Operation& member : members_) {
    call.count += member.call.count;
    call.detail = mix(call.detail, member.call.hash());
    timeout = std::min(timeout, member.timeout);
  }
  if (buffer_.size() < bytes_of(call)) buffer_.resize(bytes_of(call));
  std::byte* next = buffer_.data();
  for (const Operation& member : members_) {
    if (member.factor) {
      scale(next, member.in, member.call.count, tutti_dtype(call.dtype), *member.factor);
    } else {
      std::copy_n(member.in, bytes_of(member.call), next);
    }
    next += bytes_of(member.call);
  }

  label_.clear();
  fmt::format_to(std::back_inserter(label_), "{} of a batch", members_.size());
  return fused_ = {.call = call,
                   .in = buffer_.data(),
                   .out = buffer_.data(),
                   .in_place = true,
                   .timeout = timeout,
                   .label = label_};
}

size_t Coalescer::end() {
  if (members_.size() == 1) return 1;
  const std::byte* next = buffer_.data();
  for (const Operation& member : members_) {
    std::copy_n(next, bytes_of(member.call), member.out);
    next += bytes_of(member.call);
  }
  return members_.size();
}

}  // namespace tutti
