// Memory that is kept from call to call, and only grows.
#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <new>
#include <tutti/tutti.hpp>

namespace tutti::fused {

template <class Allocator>
class BasicScratch {
 public:
  // The previous contents may be lost.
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

// Each tile reads all of a packed B, which is quicker from huge pages.
struct PrivateMemory {
  static void* allocate(size_t bytes) {
    constexpr size_t cache_line = 64, huge_page = 2 << 20;
    const bool is_large = bytes >= huge_page;
    void* memory = nullptr;
    if (posix_memalign(&memory, is_large ? huge_page : cache_line, bytes) != 0)
      throw std::bad_alloc();
    if (is_large) madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
  }
  void operator()(void* memory) const { std::free(memory); }
};

struct MappedMemory {
  static void* allocate(size_t bytes) { return MappedAllocator<std::byte>().allocate(bytes); }
  void operator()(void* memory) const { tutti_mem_free(memory); }
};

using Scratch = BasicScratch<PrivateMemory>;
// Ranks on this host read mapped memory without a copy, and RDMA keeps it registered.
using MappedScratch = BasicScratch<MappedMemory>;

}  // namespace tutti::fused
