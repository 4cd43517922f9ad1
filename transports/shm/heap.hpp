// The memory behind tutti_mem_alloc. All of it is one sparse file, which a peer is handed once, so
// that a buffer is named by an offset and costs no descriptor.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <span>

#include "transports/shm/mapping.hpp"

namespace tutti {

class Heap {
 public:
  void* allocate(size_t bytes);
  // Returns false if `memory` did not come from `allocate`.
  bool free(void* memory);

  // Where the bytes lie in the file, if they do.
  std::optional<size_t> offset_of(std::span<const std::byte> bytes);
  // Empty where memfd is denied. The heap then gives private memory.
  const Descriptor& file();

 private:
  struct Allocation {
    size_t offset;
    std::unique_ptr<Mapping> mapping;
  };

  void open();
  size_t take(size_t size);
  void give_back(size_t offset, size_t size);

  std::mutex mutex_;
  Descriptor file_;
  bool opened_ = false;
  size_t file_size_ = 0;
  std::map<const std::byte*, Allocation, std::greater<>> allocations_;
  std::map<size_t, size_t> holes_;  // Sizes by offset; no two touch.
};

}  // namespace tutti
