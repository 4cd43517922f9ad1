// The buffers that are known to stay mapped, with what modules keep for each. Nothing is ever kept
// for other memory, so a buffer that is mapped again at the same address meets nothing stale.
#pragma once

#include <tutti/module.hpp>

#include <map>
#include <mutex>

namespace tutti {

class Regions {
 public:
  enum class Origin : uint8_t { allocated, registered };

  // Buffers may overlap, and one may be added several times.
  void add(std::span<std::byte> buffer, Origin origin);
  // Drops all that was kept for the buffer that starts here. Returns false if there is none.
  // Whatever was registered within an allocation goes with it.
  bool remove(const void* start, Origin origin);
  // Removes every buffer that starts within these bytes.
  void remove_within(std::span<const std::byte> bytes);

  // See ModuleContext::keep.
  std::shared_ptr<void> keep(std::span<const std::byte> bytes, const void* owner,
                             const ModuleContext::Maker& make);

 private:
  struct Region {
    std::span<std::byte> buffer;
    Origin origin;
    std::mutex mutex;  // For the fields below.
    bool removed = false;
    std::map<const void*, std::shared_ptr<void>> kept;
  };
  using Table = std::multimap<const std::byte*, std::shared_ptr<Region>>;

  std::shared_ptr<Region> find(std::span<const std::byte> bytes);
  static void drop_kept(Region& region);

  // A module may block as it makes or drops what it keeps, so neither happens under this mutex.
  std::mutex mutex_;
  Table regions_;
  size_t longest_ = 0;  // The longest buffer ever added, which bounds a search.
};

// The context's `keep` uses this process's Regions.
ModuleContext module_context(std::map<std::string, std::string> settings);

}  // namespace tutti
