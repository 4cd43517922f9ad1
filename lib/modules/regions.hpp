// The buffers that are known to stay mapped, with what modules keep for each. Nothing is ever kept
// for other memory, so a buffer that is mapped again at the same address meets nothing stale.
#pragma once

#include <tutti/module.hpp>

#include <map>
#include <mutex>

namespace tutti {

class Regions {
 public:
  // Returns false, and adds nothing, if the buffer overlaps one that is there.
  bool add(std::span<std::byte> buffer);
  // Drops all that was kept for the buffer that starts here. Returns false if there is none.
  bool remove(const void* start);

  // See ModuleContext::keep.
  std::shared_ptr<void> keep(std::span<const std::byte> bytes, const void* owner,
                             const ModuleContext::Maker& make);

 private:
  struct Region {
    std::span<std::byte> buffer;
    std::map<const void*, std::shared_ptr<void>> kept;
  };

  std::mutex mutex_;
  std::map<const std::byte*, Region, std::greater<>> regions_;
};

// Its `keep` leads to the process's own regions.
ModuleContext module_context(const VerbsSettings& verbs);

}  // namespace tutti
