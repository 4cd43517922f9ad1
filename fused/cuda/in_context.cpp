#include "fused/cuda/in_context.hpp"

#include <map>

namespace tutti::fused::cuda {
namespace {

struct Dropped {
  std::mutex mutex;
  std::map<CUcontext, std::vector<std::shared_ptr<void>>> objects;
};

// Never destroyed, since CUDA's threads outlive static objects.
Dropped& dropped() {
  static auto* const all = new Dropped;
  return *all;
}

}  // namespace

void destroy_later(CUcontext context, std::shared_ptr<void> object) {
  const std::lock_guard lock(dropped().mutex);
  dropped().objects[context].push_back(std::move(object));
}

void destroy_dropped(CUcontext context) {
  const ContextScope scope(context);
  std::unique_lock lock(dropped().mutex);
  const auto objects = dropped().objects.extract(context);
  lock.unlock();
}

}  // namespace tutti::fused::cuda
