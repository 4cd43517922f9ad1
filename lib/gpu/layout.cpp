#include "lib/gpu/layout.hpp"

#include "lib/reduce/types.hpp"

namespace tutti::device {

using enum Collective;

Layout::Layout(const Operation& of, int rank, int size)
    : operation(of),
      call(of.call),
      element_size(types[call.dtype].size),
      rank_(rank),
      blocks_(shares_one_buffer(call.collective) ? 1 : size) {}

bool Layout::many_in() const { return is(reduce_scatter) || is(alltoall) || is(scatter); }
bool Layout::many_out() const { return is(allgather) || is(alltoall) || is(gather); }
bool Layout::sends_all_the_same() const { return is(allreduce) || is(broadcast) || is(allgather); }

Extent Layout::side(std::span<const Block> uneven, std::byte* even, bool many, int block) const {
  if (!many && blocks_ > 1 && block != rank_) return {};
  if (call.uneven) return {address_of(uneven[block].data), uneven[block].count * element_size};
  return {address_of(even) + (many ? block * size_of(block) : 0), size_of(block)};
}

Extent Layout::input(int block) const {
  if ((is(broadcast) || is(scatter)) && rank_ != call.root) return {};
  return side(operation.ins, operation.in, many_in(), block);
}

Extent Layout::output(int block) const {
  if ((is(reduce) || is(gather)) && rank_ != call.root) return {};
  return side(operation.outs, operation.out, many_out(), block);
}

uint64_t Layout::size_of(int block) const {
  if (!call.uneven) return call.count * element_size;
  return std::max(operation.ins[block].count, operation.outs[block].count) * element_size;
}

uint64_t Layout::longest() const {
  uint64_t most = size_of(0);
  for (int block = 1; call.uneven && block < blocks_; ++block)
    most = std::max(most, size_of(block));
  return most;
}

Extent Layout::sent(int to) const {
  if ((is(reduce) || is(gather)) && to != call.root) return {};
  return input(blocks_ == 1 ? 0 : many_in() ? to : rank_);
}

Extent Layout::received(int from) const {
  if ((is(broadcast) || is(scatter)) && from != call.root) return {};
  return output(blocks_ == 1 ? 0 : many_out() ? from : rank_);
}

}  // namespace tutti::device
