// Host memory that a GPU reads and writes too.
#pragma once

#include <atomic>
#include <memory>

#include "transports/cuda_ipc/gpu.hpp"

namespace tutti::device {

using cuda::Address;

struct FreePinned {
  cuda::Gpu* gpu = nullptr;
  void operator()(void* memory) const { gpu->free_pinned(memory); }
};
using Pinned = std::unique_ptr<std::byte, FreePinned>;

inline Pinned make_pinned(cuda::Gpu& gpu, size_t bytes) {
  return {static_cast<std::byte*>(gpu.allocate_pinned(bytes)), {&gpu}};
}

inline Address address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

// A word that a kernel, a stream or another process may use at the same time.
template <class T>
std::atomic_ref<T> word(T& value) {
  return std::atomic_ref<T>(value);
}

}  // namespace tutti::device
