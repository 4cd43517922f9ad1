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

  // See ModuleContext::keep.
  std::shared_ptr<void> keep(std::span<const std::byte> bytes, const void* owner,
                             const ModuleContext::Maker& make);

 private:
  struct Region {
    std::span<std::byte> buffer;
    Origin origin;
    std::map<const void*, std::shared_ptr<void>> kept;
  };

  std::mutex mutex_;
  std::multimap<const std::byte*, Region> regions_;
  size_t longest_ = 0;  // Of all that were ever added. It bounds a search.
};

// Its `keep` leads to the process's own regions.
ModuleContext module_context(const VerbsSettings& verbs);

}  // namespace tutti
