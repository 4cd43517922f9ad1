#include "transports/verbs/pinning.hpp"

#include <bit>

#include "transports/verbs/pin_cost.hpp"

namespace tutti::verbs {
namespace {

// Peers only read, so no key ever lets a peer write to a caller's buffer.
constexpr unsigned source_access = IBV_ACCESS_REMOTE_READ;
constexpr unsigned target_access = IBV_ACCESS_LOCAL_WRITE;

}  // namespace

std::optional<Pinned> Pinning::pin(std::span<const std::byte> bytes, Use use) const {
  Pinned pinned{const_cast<std::byte*>(bytes.data())};
  for (size_t rail = 0; rail < rails_.size(); ++rail) {
    std::shared_ptr<Registration>& registration = pinned.on_rail.at(rail);
    registration = find_kept(rails_[rail], bytes);
    if (registration && *registration) continue;
    if (!should_pin(bytes.size(), rails_.size(), setting_)) return std::nullopt;
    registration = std::make_shared<Registration>(
        rails_[rail], bytes, use == Use::source ? source_access : target_access);
    if (!*registration) return std::nullopt;
  }
  return pinned;
}

// A failed registration (a read-only buffer, or the memlock limit) is cached too, and not retried.
std::shared_ptr<Registration> Pinning::find_kept(const std::shared_ptr<Device>& device,
                                                 std::span<const std::byte> bytes) const {
  const auto make = [&](std::span<std::byte> buffer) {
    return std::make_shared<Registration>(device, buffer, source_access | target_access);
  };
  return std::static_pointer_cast<Registration>(context_.keep(bytes, device.get(), make));
}

std::shared_ptr<const Pinned> Pinning::pin_gpu(const DeviceMemory& memory) {
  const std::lock_guard lock(gpu_mutex_);
  if (memory.start == gpu_memory_.start && memory.bytes == gpu_memory_.bytes &&
      memory.dma_buf == gpu_memory_.dma_buf) {
    if (std::shared_ptr<const Pinned> known = pinned_gpu_.lock()) return known;
  }
  const auto pinned = std::make_shared<Pinned>();
  pinned->data = reinterpret_cast<std::byte*>(memory.start);
  for (size_t rail = 0; rail < rails_.size(); ++rail) {
    std::shared_ptr<Registration>& registration = pinned->on_rail.at(rail);
    registration =
        std::make_shared<Registration>(rails_[rail], memory, source_access | target_access);
    if (!*registration) return nullptr;
  }
  gpu_memory_ = memory;
  pinned_gpu_ = pinned;
  return pinned;
}

Pinned Pinning::take_block(size_t size) {
  Block& block = idle_block(std::bit_ceil(size));
  Pinned pinned = block.pinned;
  pinned.block = std::shared_ptr<Block>(&block, [this](Block* done) {
    const std::lock_guard lock(mutex_);
    idle_[done->pages.bytes().size()].push_back(done);
  });
  const std::lock_guard lock(mutex_);
  block.taken = pinned.block;
  return pinned;
}

Pinning::Block& Pinning::idle_block(size_t size) {
  const std::lock_guard lock(mutex_);
  if (std::vector<Block*>& idle = idle_[size]; !idle.empty()) {
    Block* warmest = idle.back();
    idle.pop_back();
    return *warmest;
  }
  auto block = std::make_unique<Block>(size);
  block->pinned.data = block->pages.bytes().data();
  for (size_t rail = 0; rail < rails_.size(); ++rail) {
    block->pinned.on_rail.at(rail) =
        Registration::require(rails_[rail], block->pages.bytes(), source_access | target_access);
  }
  const std::byte* data = block->pinned.data;
  return *(blocks_[data] = std::move(block));
}

std::optional<Pinned> Pinning::find_block(const std::byte* data) {
  const std::lock_guard lock(mutex_);
  const auto found = blocks_.find(data);
  if (found == blocks_.end()) return std::nullopt;
  Pinned pinned = found->second->pinned;
  pinned.block = found->second->taken.lock();
  return pinned.block ? std::optional(std::move(pinned)) : std::nullopt;
}

}  // namespace tutti::verbs
