// Gives a large message memory that is registered on all of a link's rails: the caller's buffer,
// registered permanently or for this one message, or else a staging block.
#pragma once

#include <map>
#include <mutex>

#include "lib/os/lazy_memory.hpp"
#include "transports/verbs/device.hpp"

namespace tutti::verbs {

// The memory stays registered, and a block stays taken, for as long as a copy of this is held.
struct Pinned {
  std::byte* data = nullptr;
  std::array<std::shared_ptr<Registration>, max_rails> on_rail;
  std::shared_ptr<void> block;
};

// Thread-safe. The object must outlive every Pinned that it returns.
class Pinning {
 public:
  enum class Use : uint8_t { source, target };

  Pinning(std::vector<std::shared_ptr<Device>> rails, ModuleContext context,
          std::optional<bool> setting)
      : rails_(std::move(rails)), context_(std::move(context)), setting_(setting) {}

  // Returns nothing if staging is cheaper, or if the memory cannot be registered.
  std::optional<Pinned> pin(std::span<const std::byte> bytes, Use use) const;
  Pinned take_block(size_t size);
  // All of a GPU's memory, or null if a rail cannot reach it. Those who hold it share one
  // registration on each rail.
  std::shared_ptr<const Pinned> pin_gpu(const DeviceMemory& memory);
  // The taken block that starts at `data`, if any, so that data with many readers is staged once.
  std::optional<Pinned> find_block(const std::byte* data);

 private:
  struct Block {
    explicit Block(size_t size) : pages(size) {}

    LazyMemory pages;  // Whole pages, so that pinning them affects no other memory.
    Pinned pinned;
    std::weak_ptr<void> taken;
  };

  [[nodiscard]] std::shared_ptr<Registration> find_kept(const std::shared_ptr<Device>& device,
                                                        std::span<const std::byte> bytes) const;
  Block& idle_block(size_t size);

  const std::vector<std::shared_ptr<Device>> rails_;
  const ModuleContext context_;
  const std::optional<bool> setting_;  // verbs_pin

  std::mutex mutex_;
  std::map<const std::byte*, std::unique_ptr<Block>> blocks_;
  std::map<size_t, std::vector<Block*>> idle_;  // By size. The last was used most recently.

  std::mutex
      gpu_mutex_;  // Registering takes long, and must not hold up the links that need blocks.
  DeviceMemory gpu_memory_{};
  std::weak_ptr<const Pinned> pinned_gpu_;
};

}  // namespace tutti::verbs
