// Memory that is shared through a memfd. It has no name in any file system, so nothing is left of
// it after a kill, and it lasts for as long as anyone maps it.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "lib/os/descriptor.hpp"

namespace tutti {

// A file that can grow but never shrink under a peer's mapping. Empty, with errno, on failure.
Descriptor create_memory_file(const char* name, size_t size);
// Returns false, with errno, on failure.
bool resize_memory_file(const Descriptor& file, size_t size);
size_t size_of_file(const Descriptor& file);

class Mapping {
 public:
  // An empty `file` gives private memory.
  Mapping(const Descriptor& file, size_t offset, size_t size, bool writable);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  // Needs no descriptor, and may move the mapping.
  void grow(size_t size);
  // Whether a forked child lacks the mapping.
  void keep_from_children(bool kept);
  // Moves the pages of `other`, which has the same size, to this address. With no `other`, any
  // access faults from now on, and the address stays reserved.
  void replace_pages(std::unique_ptr<Mapping> other);
  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] size_t size() const { return size_; }

 private:
  std::byte* data_;
  size_t size_;
};

// The next two may be called again after they have thrown for lack of descriptors.

// Passes descriptors over a Unix socket, with a few bytes. Sending to a closed socket does nothing.
void send_files(int socket, std::span<const std::byte> bytes, std::span<const int> files);
// Gives no descriptors while nothing has come, and throws if anything else than `bytes.size()`
// bytes and `count` descriptors does.
std::vector<Descriptor> receive_files(int socket, std::span<std::byte> bytes, size_t count);

}  // namespace tutti
