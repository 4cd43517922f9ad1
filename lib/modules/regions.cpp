#include "lib/modules/regions.hpp"

#include <algorithm>
#include <utility>

#include "lib/os/descriptor.hpp"

namespace tutti {

void Regions::add(std::span<std::byte> buffer, Origin origin) {
  auto region = std::make_shared<Region>();
  region->buffer = buffer;
  region->origin = origin;
  const std::lock_guard lock(mutex_);
  regions_.emplace(buffer.data(), std::move(region));
  longest_ = std::max(longest_, buffer.size());
}

bool Regions::remove(const void* start, Origin origin) {
  std::unique_lock lock(mutex_);
  const auto [first, last] = regions_.equal_range(static_cast<const std::byte*>(start));
  const auto found =
      std::find_if(first, last, [&](auto& its) { return its.second->origin == origin; });
  if (found == last) return false;
  const std::shared_ptr<Region> region = found->second;
  regions_.erase(found);
  lock.unlock();
  drop_kept(*region);
  if (origin == Origin::allocated) remove_within(region->buffer);
  return true;
}

void Regions::remove_within(std::span<const std::byte> bytes) {
  Table removed;
  std::unique_lock lock(mutex_);
  const auto last = regions_.lower_bound(bytes.data() + bytes.size());
  for (auto next = regions_.lower_bound(bytes.data()); next != last;) {
    removed.insert(regions_.extract(next++));
  }
  lock.unlock();
  for (const auto& [start, region] : removed) drop_kept(*region);
}

std::shared_ptr<void> Regions::keep(std::span<const std::byte> bytes, const void* owner,
                                    const ModuleContext::Maker& make) {
  const std::shared_ptr<Region> region = find(bytes);
  if (!region) return nullptr;
  const std::lock_guard lock(region->mutex);
  if (region->removed) return nullptr;
  std::shared_ptr<void>& kept = region->kept[owner];
  if (!kept) kept = make(region->buffer);
  return kept;
}

std::shared_ptr<Regions::Region> Regions::find(std::span<const std::byte> bytes) {
  const std::lock_guard lock(mutex_);
  for (auto next = regions_.upper_bound(bytes.data()); next != regions_.begin();) {
    const std::shared_ptr<Region>& region = (--next)->second;
    const size_t reach = bytes.data() - region->buffer.data() + bytes.size();
    if (reach > longest_) break;
    if (reach <= region->buffer.size()) return region;
  }
  return nullptr;
}

void Regions::drop_kept(Region& region) {
  std::unique_lock lock(region.mutex);
  region.removed = true;
  const auto kept = std::exchange(region.kept, {});
  lock.unlock();
}

ModuleContext module_context(std::map<std::string, std::string> settings) {
  const auto keep = [](std::span<const std::byte> bytes, const void* owner,
                       const ModuleContext::Maker& make) {
    return per_process<Regions>().keep(bytes, owner, make);
  };
  return {keep, std::move(settings)};
}

}  // namespace tutti
