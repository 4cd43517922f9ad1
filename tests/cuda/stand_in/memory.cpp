// Device memory, pinned memory and CUDA IPC.
//
// A block of device memory is a file in memory, mapped where only the stand-in knows. Its device
// address is another mapping, which nobody may touch. Another process opens the file through /proc.
#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "tests/cuda/stand_in/machine.hpp"

namespace tutti::stand_in {
namespace {

constexpr size_t header_bytes = 4096;
// What is new holds this, as far as it is cheap.
constexpr int garbage = 0xcd;
constexpr size_t garbage_bytes = 64 << 10;

struct Handle {
  uint64_t inode;
  size_t size;
  pid_t process;
  int file;
  int device;
};

// An address is never used again, so that a stale one is caught.
CUdeviceptr reserve(size_t bytes) {
  void* start = mmap(nullptr, bytes + header_bytes, PROT_NONE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(start != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  return reinterpret_cast<CUdeviceptr>(start);
}

uint64_t inode_of(int file) {
  struct stat facts {};
  return fstat(file, &facts) == 0 ? facts.st_ino : 0;
}

std::shared_ptr<Block> new_block(Block::Kind kind, size_t size) {
  auto block = std::make_shared<Block>();
  block->kind = kind;
  block->size = size;
  block->context = &current();
  block->device = current().device;
  require(size > 0, CUDA_ERROR_INVALID_VALUE);
  return block;
}

void map_file(Block& block) {
  void* start =
      mmap(nullptr, header_bytes + block.size, PROT_READ | PROT_WRITE, MAP_SHARED, block.file, 0);
  require(start != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  block.header = static_cast<Header*>(start);
  block.bytes = static_cast<std::byte*>(start) + header_bytes;
  block.inode = inode_of(block.file);
  block.start = reserve(block.size);
}

CUdeviceptr enter(const std::shared_ptr<Block>& block) {
  const std::lock_guard lock(world().mutex);
  world().blocks[block->start] = block;
  return block->start;
}

void remove(Block& block) {
  block.freed = true;
  const std::lock_guard lock(world().mutex);
  world().blocks.erase(block.start);
}

std::shared_ptr<Block> block_starting_at(CUdeviceptr address, Block::Kind kind) {
  std::shared_ptr<Block> block = block_at(address);
  require(block && block->start == address && block->kind == kind, CUDA_ERROR_INVALID_VALUE);
  return block;
}

std::shared_ptr<Block> first_block(const std::function<bool(const Block&)>& fits) {
  const std::lock_guard lock(world().mutex);
  for (const auto& [start, block] : world().blocks) {
    if (fits(*block)) return block;
  }
  return nullptr;
}

std::shared_ptr<Block> registered_at(const void* start, size_t bytes) {
  const auto* first = static_cast<const std::byte*>(start);
  return first_block([&](const Block& block) {
    return block.is_host() && first < block.bytes + block.size && block.bytes < first + bytes;
  });
}

// A process that has ended has no mappings, even while nobody has waited for it.
bool has_mappings(pid_t process) {
  const int file = open(fmt::format("/proc/{}/maps", process).c_str(), O_RDONLY | O_CLOEXEC);
  char first = 0;
  const bool has = read(file, &first, 1) == 1;
  close(file);
  return has;
}

}  // namespace

Block::~Block() {
  if (header != nullptr) munmap(header, header_bytes + size);
  if (file >= 0) close(file);
  if (kind == Kind::pinned) munmap(bytes, size);
}

std::shared_ptr<Block> block_at(CUdeviceptr address) {
  const std::lock_guard lock(world().mutex);
  const auto next = world().blocks.upper_bound(address);
  if (next == world().blocks.begin()) return nullptr;
  const std::shared_ptr<Block>& block = std::prev(next)->second;
  return address - block->start < block->size ? block : nullptr;
}

std::shared_ptr<Block> reachable_block(CUdeviceptr address, size_t bytes) {
  const CUctx_st& context = *running_stream().context;
  std::shared_ptr<Block> block = block_at(address);
  require(block && bytes <= block->start + block->size - address, CUDA_ERROR_ILLEGAL_ADDRESS);
  // With unified addressing, every context has what any has allocated on the host.
  require(block->context == &context || block->kind == Block::Kind::pinned ||
              (block->kind == Block::Kind::allocated && context.reaches[block->device]),
          CUDA_ERROR_ILLEGAL_ADDRESS);
  return block;
}

std::byte* reach(CUdeviceptr address, size_t bytes) {
  const std::shared_ptr<Block> block = reachable_block(address, bytes);
  return block->bytes + (address - block->start);
}

}  // namespace tutti::stand_in

using namespace tutti::stand_in;

size_t stand_in_blocks() {
  const std::lock_guard lock(world().mutex);
  return world().blocks.size();
}

size_t stand_in_bytes_read_by_peers(CUdeviceptr address) {
  return block_at(address)->header->bytes_read_by_peers;
}

CUresult cuMemAlloc(CUdeviceptr* dptr, size_t bytesize) {
  return call("cuMemAlloc", [&] {
    const auto block = new_block(Block::Kind::allocated, bytesize);
    block->file = memfd_create("device memory", MFD_CLOEXEC);
    require(ftruncate(block->file, header_bytes + bytesize) == 0, CUDA_ERROR_OUT_OF_MEMORY);
    map_file(*block);
    std::memset(block->bytes, garbage, std::min(bytesize, garbage_bytes));
    *dptr = enter(block);
  });
}

CUresult cuMemFree(CUdeviceptr dptr) {
  return call("cuMemFree", [&] {
    const auto block = block_starting_at(dptr, Block::Kind::allocated);
    synchronize(current());
    for (const pid_t importer : block->header->importers) {
      if (importer != 0 && has_mappings(importer)) {
        undefined_behaviour("memory is freed that another process has open");
      }
    }
    remove(*block);
  });
}

CUresult cuMemHostAlloc(void** pp, size_t bytesize, unsigned /*Flags*/) {
  return call("cuMemHostAlloc", [&] {
    const auto block = new_block(Block::Kind::pinned, bytesize);
    *pp = mmap(nullptr, bytesize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(*pp != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
    block->bytes =
        static_cast<std::byte*>(std::memset(*pp, garbage, std::min(bytesize, garbage_bytes)));
    block->start = reinterpret_cast<CUdeviceptr>(*pp);
    enter(block);
  });
}

CUresult cuMemFreeHost(void* p) {
  return call("cuMemFreeHost", [&] {
    const auto block = block_starting_at(reinterpret_cast<CUdeviceptr>(p), Block::Kind::pinned);
    synchronize(current());
    remove(*block);
  });
}

// The device knows registered memory by another address, as it may with the real driver.
CUresult cuMemHostRegister(void* p, size_t bytesize, unsigned Flags) {
  return call("cuMemHostRegister", [&] {
    require(Flags == CU_MEMHOSTREGISTER_DEVICEMAP, CUDA_ERROR_NOT_SUPPORTED);
    require(!registered_at(p, bytesize), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    const auto block = new_block(Block::Kind::registered, bytesize);
    block->bytes = static_cast<std::byte*>(p);
    block->start = reserve(bytesize);
    enter(block);
  });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* pdptr, void* p, unsigned Flags) {
  return call("cuMemHostGetDevicePointer", [&] {
    const auto block = registered_at(p, 1);
    require(Flags == 0 && block && block->context == &current(), CUDA_ERROR_INVALID_VALUE);
    *pdptr = block->start + (static_cast<std::byte*>(p) - block->bytes);
  });
}

CUresult cuMemHostUnregister(void* p) {
  return call("cuMemHostUnregister", [&] {
    const auto block = registered_at(p, 1);
    require(block && block->bytes == p && block->kind == Block::Kind::registered,
            CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    synchronize(current());
    remove(*block);
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* pbase, size_t* psize, CUdeviceptr dptr) {
  return call("cuMemGetAddressRange", [&] {
    current();
    const auto block = block_at(dptr);
    require(block != nullptr, CUDA_ERROR_NOT_FOUND);
    *pbase = block->start;
    *psize = block->size;
  });
}

CUresult cuPointerGetAttributes(unsigned numAttributes, CUpointer_attribute* attributes,
                                void** data, CUdeviceptr ptr) {
  return call("cuPointerGetAttributes", [&] {
    const auto block = block_at(ptr);
    const int type = !block ? 0 : block->is_host() ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
    const std::map<CUpointer_attribute, int> values{
        {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, type},
        {CU_POINTER_ATTRIBUTE_IS_MANAGED, 0},
        {CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, block ? block->device : CU_DEVICE_INVALID}};
    for (unsigned index = 0; index < numAttributes; ++index) {
      require(values.contains(attributes[index]), CUDA_ERROR_INVALID_VALUE);
      *static_cast<int*>(data[index]) = values.at(attributes[index]);
    }
  });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* pHandle, CUdeviceptr dptr) {
  return call("cuIpcGetMemHandle", [&] {
    const auto block = block_starting_at(dptr, Block::Kind::allocated);
    require(block->context == &current(), CUDA_ERROR_INVALID_CONTEXT);
    const Handle handle{block->inode, block->size, getpid(), block->file, block->device};
    *pHandle = {};
    std::memcpy(pHandle, &handle, sizeof handle);
  });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* pdptr, CUipcMemHandle handle, unsigned Flags) {
  return call("cuIpcOpenMemHandle", [&] {
    Handle its{};
    std::memcpy(&its, &handle, sizeof its);
    require(Flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, CUDA_ERROR_INVALID_VALUE);
    require(its.process != getpid(), CUDA_ERROR_INVALID_CONTEXT);
    const auto block = new_block(Block::Kind::opened, its.size);
    if (const auto known = first_block([&](const Block& other) {
          return other.inode == its.inode && other.context == block->context;
        })) {
      const std::lock_guard lock(world().mutex);
      ++known->opens;
      *pdptr = known->start;
      return;
    }
    block->file =
        open(fmt::format("/proc/{}/fd/{}", its.process, its.file).c_str(), O_RDWR | O_CLOEXEC);
    require(inode_of(block->file) == its.inode, CUDA_ERROR_INVALID_HANDLE);
    map_file(*block);
    block->device = its.device;
    if (its.device == current().device) current().shares_device = true;
    const auto claim = [](std::atomic<pid_t>& place) {
      pid_t nobody = 0;
      return place.compare_exchange_strong(nobody, getpid());
    };
    require(std::ranges::any_of(block->header->importers, claim), CUDA_ERROR_TOO_MANY_PEERS);
    *pdptr = enter(block);
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr dptr) {
  return call("cuIpcCloseMemHandle", [&] {
    const auto block = block_starting_at(dptr, Block::Kind::opened);
    require(block->context == current_or_null(), CUDA_ERROR_INVALID_CONTEXT);
    if (const std::lock_guard lock(world().mutex); --block->opens > 0) return;
    remove(*block);
    auto& importers = block->header->importers;
    *std::find(importers.begin(), importers.end(), getpid()) = 0;
  });
}
