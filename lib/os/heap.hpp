// The memory behind tutti_mem_alloc. All of it is one sparse file, which a peer is handed once, so
// that a buffer is named by an offset and costs no descriptor.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <span>

#include "lib/os/mapping.hpp"

namespace tutti {

class Heap {
 public:
  enum class Owner : uint8_t { library, caller };
  // How much of the caller's memory a forked child gets a copy of.
  static constexpr size_t max_forked_bytes = size_t{64} << 20;

  void* allocate(size_t bytes, Owner owner = Owner::library);
  // Returns false if `memory` is no allocation of this owner's.
  bool free(void* memory, Owner owner = Owner::library);
  // In whole pages. Empty if `memory` is no allocation of this owner's.
  std::span<std::byte> extent_of(void* memory, Owner owner);

  // Where the bytes lie in the file, if they do.
  std::optional<size_t> offset_of(std::span<const std::byte> bytes);
  // Empty where memfd is denied. The heap then gives private memory.
  const Descriptor& file();

  // The three handlers of a fork. A shared mapping would show the child its parent's later writes,
  // so the child gets private copies, which the parent takes before it forks.
  void prepare_fork();
  // Returns whether the child has all of the caller's memory.
  bool resume_after_fork();
  // Called on the child's new heap, which takes over the caller's allocations.
  void inherit(Heap& parents);

 private:
  struct Allocation {
    std::optional<size_t> offset;  // In the file. Private memory has none.
    Owner owner;
    std::unique_ptr<Mapping> mapping;
    std::unique_ptr<Mapping> copy;  // Only during a fork.

    [[nodiscard]] bool needs_copy() const { return offset && owner == Owner::caller; }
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
