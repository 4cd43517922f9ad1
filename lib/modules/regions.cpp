#include "lib/modules/regions.hpp"

#include <algorithm>

#include "transports/descriptor.hpp"

namespace tutti {

void Regions::add(std::span<std::byte> buffer, Origin origin) {
  const std::lock_guard lock(mutex_);
  regions_.emplace(buffer.data(), Region{buffer, origin});
  longest_ = std::max(longest_, buffer.size());
}

bool Regions::remove(const void* start, Origin origin) {
  const std::lock_guard lock(mutex_);
  const auto [first, last] = regions_.equal_range(static_cast<const std::byte*>(start));
  const auto found =
      std::find_if(first, last, [&](auto& its) { return its.second.origin == origin; });
  if (found == last) return false;
  const std::span buffer = found->second.buffer;
  if (origin == Origin::registered || buffer.empty()) {
    regions_.erase(found);
  } else {
    regions_.erase(first, regions_.lower_bound(buffer.data() + buffer.size()));
  }
  return true;
}

std::shared_ptr<void> Regions::keep(std::span<const std::byte> bytes, const void* owner,
                                    const ModuleContext::Maker& make) {
  const std::lock_guard lock(mutex_);
  for (auto next = regions_.upper_bound(bytes.data()); next != regions_.begin();) {
    Region& region = (--next)->second;
    const size_t reach = bytes.data() - region.buffer.data() + bytes.size();
    if (reach > longest_) break;
    if (reach > region.buffer.size()) continue;
    std::shared_ptr<void>& kept = region.kept[owner];
    if (!kept) kept = make(region.buffer);
    return kept;
  }
  return nullptr;
}

ModuleContext module_context(const VerbsSettings& verbs) {
  const auto keep = [](std::span<const std::byte> bytes, const void* owner,
                       const ModuleContext::Maker& make) {
    return per_process<Regions>().keep(bytes, owner, make);
  };
  return {keep, verbs};
}

}  // namespace tutti
