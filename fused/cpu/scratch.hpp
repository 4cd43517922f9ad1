// Memory that is kept from call to call, and only grows.
#pragma once

#include <new>
#include <tutti/tutti.hpp>

namespace tutti::fused {

template <class Allocator>
class BasicScratch {
 public:
  // What it held may be lost.
  template <class T = std::byte>
  T* reserve(size_t count) {
    if (count * sizeof(T) > size_) {
      memory_.reset();
      size_ = 0;
      memory_.reset(Allocator::allocate(count * sizeof(T)));
      size_ = count * sizeof(T);
    }
    return static_cast<T*>(memory_.get());
  }

 private:
  std::unique_ptr<void, Allocator> memory_;
  size_t size_ = 0;
};

struct PrivateMemory {
  static constexpr std::align_val_t cache_line{64};
  static void* allocate(size_t bytes) { return operator new(bytes, cache_line); }
  void operator()(void* memory) const { operator delete(memory, cache_line); }
};

struct MappedMemory {
  static void* allocate(size_t bytes) { return MappedAllocator<std::byte>().allocate(bytes); }
  void operator()(void* memory) const { tutti_mem_free(memory); }
};

using Scratch = BasicScratch<PrivateMemory>;
// Ranks on this host read it where it lies, and RDMA keeps it pinned.
using MappedScratch = BasicScratch<MappedMemory>;

}  // namespace tutti::fused
