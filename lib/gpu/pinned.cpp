#include "lib/gpu/pinned.hpp"

#include <algorithm>
#include <bit>

namespace tutti::device {

void PinnedHeap::GiveBack::operator()(std::byte* block) const {
  const std::lock_guard lock(heap->mutex_);
  heap->spare_[bytes].push_back(block);
}

PinnedHeap::Block PinnedHeap::take(size_t bytes) {
  constexpr size_t growth_bytes = 4 << 20;
  bytes = std::bit_ceil(std::max<size_t>(bytes, 128));
  std::unique_lock lock(mutex_);
  if (std::vector<std::byte*>& spare = spare_[bytes]; !spare.empty()) {
    Block block(spare.back(), {this, bytes});
    spare.pop_back();
    return block;
  }
  if (unused_.size() < bytes) {
    // The proxy gives blocks back, and must not wait for a thread that waits for the device.
    lock.unlock();
    const size_t more = std::max(bytes, growth_bytes);
    const std::span fresh(grow_(more), more);
    lock.lock();
    unused_ = fresh;
  }
  return {std::exchange(unused_, unused_.subspan(bytes)).data(), {this, bytes}};
}

PinnedHeap::Block PinnedHeap::copy_of(std::span<const std::byte> bytes) {
  Block block = take(bytes.size());
  std::ranges::copy(bytes, block.get());
  return block;
}

}  // namespace tutti::device
