// Memory that peers can map, and the caller's promises about its own.
#include "lib/api/boundary.hpp"
#include "lib/device/device.hpp"
#include "lib/modules/regions.hpp"
#include "transports/shm/heap.hpp"

using namespace tutti;
using enum Regions::Origin;

tutti_status tutti_mem_alloc(size_t bytes, void** memory) {
  return guarded([&] {
    required(memory, "memory") = nullptr;
    *memory = per_process<Heap>().allocate(bytes);
    per_process<Regions>().add({static_cast<std::byte*>(*memory), bytes}, allocated);
  });
}

tutti_status tutti_mem_free(void* memory) {
  return guarded([&] {
    if (memory == nullptr) return;
    if (!per_process<Regions>().remove(memory, allocated) || !per_process<Heap>().free(memory)) {
      refuse("memory did not come from tutti_mem_alloc in this process, or has been freed");
    }
  });
}

tutti_status tutti_mem_register(void* memory, size_t bytes, tutti_memory kind) {
  return guarded([&] {
    if (memory == nullptr) refuse("memory is null");
    if (kind == TUTTI_MEMORY_CUDA) {
      device::check_buffer(memory);
    } else if (kind != TUTTI_MEMORY_HOST) {
      refuse("kind is {}, which is no tutti_memory", int(kind));
    }
    if (bytes > UINTPTR_MAX - reinterpret_cast<uintptr_t>(memory)) {
      refuse("bytes is {}, which reaches past the end of memory", bytes);
    }
    per_process<Regions>().add({static_cast<std::byte*>(memory), bytes}, registered);
  });
}

tutti_status tutti_mem_deregister(void* memory) {
  return guarded([&] {
    if (!per_process<Regions>().remove(memory, registered)) refuse("memory is not registered");
  });
}
