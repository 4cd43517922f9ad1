// Zeroed private memory whose pages cost nothing until they are touched. A link reserves all that
// it could ever need in this way, so that whether a call allocates never depends on timing.
#pragma once

#include <sys/mman.h>

#include <span>
#include <tutti/failure.hpp>

namespace tutti {

class LazyMemory {
 public:
  // Without MAP_NORESERVE, the untouched pages of many links would make a fork fail.
  explicit LazyMemory(size_t size)
      : data_(mmap(nullptr, size, PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)),
        size_(size) {
    if (data_ == MAP_FAILED) {
      throw Failure(TUTTI_SYSTEM_ERROR,
                    "cannot map memory for a link; check ulimit -v and vm.max_map_count");
    }
    // With transparent huge pages, one touched byte would cost 2 MiB.
    madvise(data_, size_, MADV_NOHUGEPAGE);
  }
  LazyMemory(const LazyMemory&) = delete;
  LazyMemory& operator=(const LazyMemory&) = delete;
  ~LazyMemory() { munmap(data_, size_); }

  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(data_); }
  [[nodiscard]] std::span<std::byte> bytes() const { return {data(), size_}; }

 private:
  void* data_;
  size_t size_;
};

}  // namespace tutti
