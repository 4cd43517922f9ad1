// Memory that peers can map, and the caller's promises about its own.
#include <pthread.h>

#include "lib/api/boundary.hpp"
#include "lib/gpu/device.hpp"
#include "lib/modules/regions.hpp"
#include "lib/os/heap.hpp"

using namespace tutti;
using enum Regions::Origin;

namespace {

thread_local Heap* forking_heap = nullptr;

void warn_of_absent_memory() try {
  warn_once(TUTTI_LOG_WARN,
            fmt::format("a forked child gets a copy of at most {} MiB of the memory from "
                        "tutti_mem_alloc or tutti.empty; it lacks the largest allocations, and "
                        "gets SIGSEGV if it touches one",
                        Heap::max_forked_bytes >> 20));
} catch (const std::bad_alloc&) {
  // No exception may pass through fork.
}

// These handlers are registered after those of the descriptors. So the heap's mutex is taken before
// theirs, and in the child `per_process` already gives a new heap.
Heap& heap_that_follows_forks() {
  Heap& heap = per_process<Heap>();
  static std::once_flag registered_handlers;
  std::call_once(registered_handlers, [] {
    pthread_atfork(
        [] {
          forking_heap = &per_process<Heap>();
          forking_heap->prepare_fork();
        },
        [] {
          if (!forking_heap->resume_after_fork()) warn_of_absent_memory();
        },
        [] { per_process<Heap>().inherit(*forking_heap); });
  });
  return heap;
}

}  // namespace

tutti_status tutti_mem_alloc(size_t bytes, void** memory) {
  return guarded([&] {
    required(memory, "memory") = nullptr;
    *memory = heap_that_follows_forks().allocate(bytes, Heap::Owner::caller);
    per_process<Regions>().add({static_cast<std::byte*>(*memory), bytes}, allocated);
  });
}

tutti_status tutti_mem_free(void* memory) {
  return guarded([&] {
    if (memory == nullptr) return;
    Heap& heap = per_process<Heap>();
    const std::span<std::byte> extent = heap.extent_of(memory, Heap::Owner::caller);
    if (extent.empty()) {
      refuse("memory did not come from tutti_mem_alloc in this process, or has been freed");
    }
    per_process<Regions>().remove_within(extent);
    heap.free(memory, Heap::Owner::caller);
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
