#include "lib/modules/regions.hpp"

#include "transports/descriptor.hpp"

namespace tutti {

bool Regions::add(std::span<std::byte> buffer) {
  const std::lock_guard lock(mutex_);
  const auto last = regions_.upper_bound(std::to_address(buffer.end()));
  if (last != regions_.end() && std::to_address(last->second.buffer.end()) > buffer.data()) {
    return false;
  }
  return regions_.try_emplace(buffer.data(), Region{buffer}).second;
}

bool Regions::remove(const void* start) {
  const std::lock_guard lock(mutex_);
  return regions_.erase(static_cast<const std::byte*>(start)) > 0;
}

std::shared_ptr<void> Regions::keep(std::span<const std::byte> bytes, const void* owner,
                                    const ModuleContext::Maker& make) {
  const std::lock_guard lock(mutex_);
  const auto found = regions_.lower_bound(bytes.data());
  if (found == regions_.end()) return nullptr;
  Region& region = found->second;
  if (std::to_address(bytes.end()) > std::to_address(region.buffer.end())) return nullptr;
  std::shared_ptr<void>& kept = region.kept[owner];
  if (!kept) kept = make(region.buffer);
  return kept;
}

ModuleContext module_context(const VerbsSettings& verbs) {
  const auto keep = [](std::span<const std::byte> bytes, const void* owner,
                       const ModuleContext::Maker& make) {
    return per_process<Regions>().keep(bytes, owner, make);
  };
  return {keep, verbs};
}

}  // namespace tutti
