#include "lib/os/heap.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>
#include <vector>

namespace tutti {

void* Heap::allocate(size_t bytes, Owner owner) {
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
  const auto offset = file_ ? std::optional(take(size)) : std::nullopt;
  auto mapping = std::make_unique<Mapping>(file_, offset.value_or(0), size, true);
  if (offset) mapping->keep_from_children(true);
  std::byte* data = mapping->data();
  allocations_[data] = {offset, owner, std::move(mapping)};
  return data;
}

bool Heap::free(void* memory, Owner owner) {
  const std::lock_guard lock(mutex_);
  const auto found = allocations_.find(static_cast<std::byte*>(memory));
  if (found == allocations_.end() || found->second.owner != owner) return false;
  if (found->second.offset) give_back(*found->second.offset, found->second.mapping->size());
  allocations_.erase(found);
  return true;
}

std::span<std::byte> Heap::extent_of(void* memory, Owner owner) {
  const std::lock_guard lock(mutex_);
  const auto found = allocations_.find(static_cast<std::byte*>(memory));
  if (found == allocations_.end() || found->second.owner != owner) return {};
  return {found->second.mapping->data(), found->second.mapping->size()};
}

std::optional<size_t> Heap::offset_of(std::span<const std::byte> bytes) {
  const std::lock_guard lock(mutex_);
  const auto found = allocations_.lower_bound(bytes.data());
  if (found == allocations_.end() || !found->second.offset) return std::nullopt;
  const size_t within = bytes.data() - found->first;
  if (within + bytes.size() > found->second.mapping->size()) return std::nullopt;
  return *found->second.offset + within;
}

// The mutex is held across the fork. The mappings pass to the child for this one fork, so that
// nothing else can be mapped at their addresses before `inherit` has replaced them.
void Heap::prepare_fork() {
  mutex_.lock();
  for (auto& [start, allocation] : allocations_) {
    if (allocation.needs_copy()) allocation.mapping->keep_from_children(false);
  }
  try {
    std::vector<Allocation*> smallest_first;
    for (auto& [start, allocation] : allocations_) {
      if (allocation.needs_copy()) smallest_first.push_back(&allocation);
    }
    std::ranges::sort(smallest_first, {}, [](Allocation* one) { return one->mapping->size(); });
    size_t copied = 0;
    for (Allocation* allocation : smallest_first) {
      const size_t size = allocation->mapping->size();
      copied += size;
      if (copied > max_forked_bytes) break;
      allocation->copy = std::make_unique<Mapping>(Descriptor(), 0, size, true);
      std::memcpy(allocation->copy->data(), allocation->mapping->data(), size);
    }
  } catch (const std::exception&) {
    // Memory has run out, so the remaining allocations will be absent from the child.
  }
}

bool Heap::resume_after_fork() {
  const std::lock_guard lock(mutex_, std::adopt_lock);
  bool complete = true;
  for (auto& [start, allocation] : allocations_) {
    if (!allocation.needs_copy()) continue;
    allocation.mapping->keep_from_children(true);
    complete &= std::exchange(allocation.copy, nullptr) != nullptr;
  }
  return complete;
}

void Heap::inherit(Heap& parents) {
  const std::lock_guard lock(parents.mutex_, std::adopt_lock);
  for (auto next = parents.allocations_.begin(); next != parents.allocations_.end();) {
    const auto entry = next++;
    Allocation& allocation = entry->second;
    if (allocation.owner != Owner::caller) continue;
    if (allocation.offset) allocation.mapping->replace_pages(std::move(allocation.copy));
    allocation.offset.reset();
    allocations_.insert(parents.allocations_.extract(entry));
  }
}

const Descriptor& Heap::file() {
  const std::lock_guard lock(mutex_);
  open();
  return file_;
}

void Heap::open() {
  if (opened_) return;
  file_ = create_memory_file("tutti-heap", 0);
  if (!file_) throw_if_shortage("create shared memory");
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
