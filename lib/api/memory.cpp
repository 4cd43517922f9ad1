// Memory that peers can map, and the caller's promises about its own.
#include <map>
#include <mutex>

#include "lib/api/boundary.hpp"
#include "transports/shm/heap.hpp"

using namespace tutti;

namespace {

struct Registry {
  std::mutex mutex;
  std::multimap<void*, size_t> buffers;
};

}  // namespace

tutti_status tutti_mem_alloc(size_t bytes, void** memory) {
  return guarded([&] {
    required(memory, "memory") = nullptr;
    *memory = per_process<Heap>().allocate(bytes);
  });
}

tutti_status tutti_mem_free(void* memory) {
  return guarded([&] {
    if (memory != nullptr && !per_process<Heap>().free(memory)) {
      refuse("memory did not come from tutti_mem_alloc in this process, or has been freed");
    }
  });
}

tutti_status tutti_mem_register(void* memory, size_t bytes, tutti_memory kind) {
  return guarded([&] {
    if (memory == nullptr) refuse("memory is null");
    if (kind == TUTTI_MEMORY_CUDA) throw Failure(TUTTI_UNSUPPORTED, "CUDA memory is not supported");
    if (kind != TUTTI_MEMORY_HOST) refuse("kind is {}, which is no tutti_memory", int(kind));
    Registry& registry = per_process<Registry>();
    const std::lock_guard lock(registry.mutex);
    registry.buffers.emplace(memory, bytes);
  });
}

tutti_status tutti_mem_deregister(void* memory) {
  return guarded([&] {
    Registry& registry = per_process<Registry>();
    const std::lock_guard lock(registry.mutex);
    if (!registry.buffers.extract(memory)) refuse("memory is not registered");
  });
}
