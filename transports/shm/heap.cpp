#include "transports/shm/heap.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace tutti {

void* Heap::allocate(size_t bytes) {
  // The kernel would grant a shared file of any size, and kill the process that touched it.
  struct sysinfo machine {};
  if (sysinfo(&machine) == 0 && bytes / machine.mem_unit > machine.totalram + machine.totalswap) {
    throw Failure(TUTTI_SYSTEM_ERROR,
                  fmt::format("cannot allocate {} bytes: this host has less memory", bytes));
  }
  const size_t page = getpagesize();
  const size_t size = (std::max<size_t>(bytes, 1) + page - 1) / page * page;
  const std::lock_guard lock(mutex_);
  open();
  const size_t offset = file_ ? take(size) : 0;
  auto mapping = std::make_unique<Mapping>(file_, offset, size, true);
  std::byte* data = mapping->data();
  allocations_[data] = {offset, std::move(mapping)};
  return data;
}

bool Heap::free(void* memory) {
  const std::lock_guard lock(mutex_);
  const auto node = allocations_.extract(static_cast<std::byte*>(memory));
  if (node && file_) give_back(node.mapped().offset, node.mapped().mapping->size());
  return !node.empty();
}

std::optional<size_t> Heap::offset_of(std::span<const std::byte> bytes) {
  const std::lock_guard lock(mutex_);
  const auto found = allocations_.lower_bound(bytes.data());
  if (found == allocations_.end() || !file_) return std::nullopt;
  const size_t within = bytes.data() - found->first;
  if (within + bytes.size() > found->second.mapping->size()) return std::nullopt;
  return found->second.offset + within;
}

const Descriptor& Heap::file() {
  const std::lock_guard lock(mutex_);
  open();
  return file_;
}

void Heap::open() {
  if (opened_) return;
  file_ = create_memory_file("tutti-heap", 0);
  if (!file_ && (errno == EMFILE || errno == ENFILE)) throw system_failure("create shared memory");
  opened_ = true;
}

size_t Heap::take(size_t size) {
  const auto hole = std::ranges::find_if(holes_, [&](const auto& h) { return h.second >= size; });
  if (hole == holes_.end()) {
    if (!resize_memory_file(file_, file_size_ + size)) {
      throw system_failure("allocate shared memory");
    }
    return (file_size_ += size) - size;
  }
  const auto [offset, room] = *hole;
  holes_.erase(hole);
  if (room > size) holes_[offset + size] = room - size;
  return offset;
}

void Heap::give_back(size_t offset, size_t size) {
  // This frees the pages even though peers still map them.
  fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
            static_cast<off_t>(size));
  if (const auto after = holes_.extract(offset + size)) size += after.mapped();
  if (auto before = holes_.lower_bound(offset); before != holes_.begin()) {
    --before;
    if (before->first + before->second == offset) {
      before->second += size;
      return;
    }
  }
  holes_[offset] = size;
}

}  // namespace tutti
