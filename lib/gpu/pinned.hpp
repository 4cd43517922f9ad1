// Host memory that a GPU reads and writes too.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "transports/cuda_ipc/gpu.hpp"

namespace tutti::device {

using cuda::Address;

inline Address address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

template <class T = std::byte>
T* pinned_at(Address address) {
  return reinterpret_cast<T*>(address);
}

// A word that a kernel or a stream may use at the same time.
template <class T>
std::atomic_ref<T> word(T& value) {
  return std::atomic_ref<T>(value);
}

constexpr size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

// Small blocks of pinned memory, for what does not fit in a launch's arguments. They are reused,
// since the driver may wait for the device to pin memory or to free it. Any thread may call.
class PinnedHeap {
 public:
  struct GiveBack {
    PinnedHeap* heap = nullptr;
    size_t bytes = 0;
    void operator()(std::byte* block) const;
  };
  using Block = std::unique_ptr<std::byte, GiveBack>;

  // `grow` gives more memory, once `first` is used up.
  PinnedHeap(std::span<std::byte> first, std::function<std::byte*(size_t)> grow)
      : unused_(first), grow_(std::move(grow)) {}

  Block take(size_t bytes);
  Block copy_of(std::span<const std::byte> bytes);

 private:
  std::mutex mutex_;
  std::span<std::byte> unused_;
  std::function<std::byte*(size_t)> grow_;
  std::map<size_t, std::vector<std::byte*>> spare_;  // By size.
};

}  // namespace tutti::device
