// Device memory, pinned memory and CUDA IPC.
//
// A device allocation is a memory file, mapped at an address that only the stand-in knows. Its
// device address is an inaccessible mapping. Another process opens the file through /proc.
#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "tests/cuda/stand_in/state.hpp"

namespace tutti::stand_in {
namespace {

constexpr size_t header_bytes = 4096;
// The first `garbage_bytes` of new memory hold this, to expose reads of uninitialised memory.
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

std::shared_ptr<Allocation> new_allocation(Allocation::Kind kind, size_t size) {
  auto allocation = std::make_shared<Allocation>();
  allocation->kind = kind;
  allocation->size = size;
  allocation->context = &current();
  allocation->device = current().device;
  require(size > 0, CUDA_ERROR_INVALID_VALUE);
  return allocation;
}

void map_file(Allocation& allocation) {
  void* start = mmap(nullptr, header_bytes + allocation.size, PROT_READ | PROT_WRITE, MAP_SHARED,
                     allocation.file, 0);
  require(start != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  allocation.header = static_cast<Header*>(start);
  allocation.bytes = static_cast<std::byte*>(start) + header_bytes;
  allocation.inode = inode_of(allocation.file);
  allocation.start = reserve(allocation.size);
}

CUdeviceptr insert(const std::shared_ptr<Allocation>& allocation) {
  const std::lock_guard lock(state().mutex);
  state().allocations[allocation->start] = allocation;
  return allocation->start;
}

void remove(Allocation& allocation) {
  allocation.freed = true;
  const std::lock_guard lock(state().mutex);
  state().allocations.erase(allocation.start);
}

std::shared_ptr<Allocation> allocation_starting_at(CUdeviceptr address, Allocation::Kind kind) {
  std::shared_ptr<Allocation> allocation = allocation_at(address);
  require(allocation && allocation->start == address && allocation->kind == kind,
          CUDA_ERROR_INVALID_VALUE);
  return allocation;
}

std::shared_ptr<Allocation> find_allocation(const std::function<bool(const Allocation&)>& fits) {
  const std::lock_guard lock(state().mutex);
  for (const auto& [start, allocation] : state().allocations) {
    if (fits(*allocation)) return allocation;
  }
  return nullptr;
}

std::shared_ptr<Allocation> registered_at(const void* start, size_t bytes) {
  const auto* first = static_cast<const std::byte*>(start);
  return find_allocation([&](const Allocation& allocation) {
    return allocation.is_host() && first < allocation.bytes + allocation.size &&
           allocation.bytes < first + bytes;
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

Allocation::~Allocation() {
  if (header != nullptr) munmap(header, header_bytes + size);
  if (file >= 0) close(file);
  if (kind == Kind::pinned) munmap(bytes, size);
}

std::shared_ptr<Allocation> allocation_at(CUdeviceptr address) {
  const std::lock_guard lock(state().mutex);
  const auto next = state().allocations.upper_bound(address);
  if (next == state().allocations.begin()) return nullptr;
  const std::shared_ptr<Allocation>& allocation = std::prev(next)->second;
  return address - allocation->start < allocation->size ? allocation : nullptr;
}

std::shared_ptr<Allocation> accessible_allocation(CUdeviceptr address, size_t bytes) {
  const CUctx_st& context = *running_stream().context;
  std::shared_ptr<Allocation> allocation = allocation_at(address);
  require(allocation && bytes <= allocation->start + allocation->size - address,
          CUDA_ERROR_ILLEGAL_ADDRESS);
  // With unified addressing, every context can access the pinned memory of every other.
  require(allocation->context == &context || allocation->kind == Allocation::Kind::pinned ||
              (allocation->kind == Allocation::Kind::allocated &&
               context.peer_access[allocation->device]),
          CUDA_ERROR_ILLEGAL_ADDRESS);
  return allocation;
}

std::byte* translate(CUdeviceptr address, size_t bytes) {
  const std::shared_ptr<Allocation> allocation = accessible_allocation(address, bytes);
  return allocation->bytes + (address - allocation->start);
}

}  // namespace tutti::stand_in

using namespace tutti::stand_in;

size_t stand_in_blocks() {
  const std::lock_guard lock(state().mutex);
  return state().allocations.size();
}

size_t stand_in_bytes_read_by_peers(CUdeviceptr address) {
  return allocation_at(address)->header->bytes_read_by_peers;
}

CUresult cuMemAlloc(CUdeviceptr* dptr, size_t bytesize) {
  return call("cuMemAlloc", [&] {
    const auto allocation = new_allocation(Allocation::Kind::allocated, bytesize);
    allocation->file = memfd_create("device memory", MFD_CLOEXEC);
    require(ftruncate(allocation->file, header_bytes + bytesize) == 0, CUDA_ERROR_OUT_OF_MEMORY);
    map_file(*allocation);
    std::memset(allocation->bytes, garbage, std::min(bytesize, garbage_bytes));
    *dptr = insert(allocation);
  });
}

CUresult cuMemFree(CUdeviceptr dptr) {
  return call("cuMemFree", [&] {
    const auto allocation = allocation_starting_at(dptr, Allocation::Kind::allocated);
    synchronize(current());
    for (const pid_t importer : allocation->header->importers) {
      if (importer != 0 && has_mappings(importer)) {
        undefined_behaviour("memory is freed that another process has open");
      }
    }
    remove(*allocation);
  });
}

CUresult cuMemHostAlloc(void** pp, size_t bytesize, unsigned /*Flags*/) {
  return call("cuMemHostAlloc", [&] {
    const auto allocation = new_allocation(Allocation::Kind::pinned, bytesize);
    *pp = mmap(nullptr, bytesize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(*pp != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
    allocation->bytes =
        static_cast<std::byte*>(std::memset(*pp, garbage, std::min(bytesize, garbage_bytes)));
    allocation->start = reinterpret_cast<CUdeviceptr>(*pp);
    insert(allocation);
  });
}

CUresult cuMemFreeHost(void* p) {
  return call("cuMemFreeHost", [&] {
    const auto allocation =
        allocation_starting_at(reinterpret_cast<CUdeviceptr>(p), Allocation::Kind::pinned);
    synchronize(current());
    remove(*allocation);
  });
}

// The device knows registered memory by another address, as it may with the real driver.
CUresult cuMemHostRegister(void* p, size_t bytesize, unsigned Flags) {
  return call("cuMemHostRegister", [&] {
    require(Flags == CU_MEMHOSTREGISTER_DEVICEMAP, CUDA_ERROR_NOT_SUPPORTED);
    require(!registered_at(p, bytesize), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    const auto allocation = new_allocation(Allocation::Kind::registered, bytesize);
    allocation->bytes = static_cast<std::byte*>(p);
    allocation->start = reserve(bytesize);
    insert(allocation);
  });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* pdptr, void* p, unsigned Flags) {
  return call("cuMemHostGetDevicePointer", [&] {
    const auto allocation = registered_at(p, 1);
    require(Flags == 0 && allocation && allocation->context == &current(),
            CUDA_ERROR_INVALID_VALUE);
    *pdptr = allocation->start + (static_cast<std::byte*>(p) - allocation->bytes);
  });
}

CUresult cuMemHostUnregister(void* p) {
  return call("cuMemHostUnregister", [&] {
    const auto allocation = registered_at(p, 1);
    require(
        allocation && allocation->bytes == p && allocation->kind == Allocation::Kind::registered,
        CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    synchronize(current());
    remove(*allocation);
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* pbase, size_t* psize, CUdeviceptr dptr) {
  return call("cuMemGetAddressRange", [&] {
    current();
    const auto allocation = allocation_at(dptr);
    require(allocation != nullptr, CUDA_ERROR_NOT_FOUND);
    *pbase = allocation->start;
    *psize = allocation->size;
  });
}

CUresult cuPointerGetAttributes(unsigned numAttributes, CUpointer_attribute* attributes,
                                void** data, CUdeviceptr ptr) {
  return call("cuPointerGetAttributes", [&] {
    const auto allocation = allocation_at(ptr);
    const int type = !allocation             ? 0
                     : allocation->is_host() ? CU_MEMORYTYPE_HOST
                                             : CU_MEMORYTYPE_DEVICE;
    const std::map<CUpointer_attribute, int> values{
        {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, type},
        {CU_POINTER_ATTRIBUTE_IS_MANAGED, 0},
        {CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, allocation ? allocation->device : CU_DEVICE_INVALID}};
    for (unsigned index = 0; index < numAttributes; ++index) {
      require(values.contains(attributes[index]), CUDA_ERROR_INVALID_VALUE);
      *static_cast<int*>(data[index]) = values.at(attributes[index]);
    }
  });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* pHandle, CUdeviceptr dptr) {
  return call("cuIpcGetMemHandle", [&] {
    const auto allocation = allocation_starting_at(dptr, Allocation::Kind::allocated);
    require(allocation->context == &current(), CUDA_ERROR_INVALID_CONTEXT);
    const Handle handle{allocation->inode, allocation->size, getpid(), allocation->file,
                        allocation->device};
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
    const auto allocation = new_allocation(Allocation::Kind::opened, its.size);
    if (const auto known = find_allocation([&](const Allocation& other) {
          return other.inode == its.inode && other.context == allocation->context;
        })) {
      const std::lock_guard lock(state().mutex);
      ++known->opens;
      *pdptr = known->start;
      return;
    }
    allocation->file =
        open(fmt::format("/proc/{}/fd/{}", its.process, its.file).c_str(), O_RDWR | O_CLOEXEC);
    require(inode_of(allocation->file) == its.inode, CUDA_ERROR_INVALID_HANDLE);
    map_file(*allocation);
    allocation->device = its.device;
    if (its.device == current().device) current().shares_device = true;
    const auto claim = [](std::atomic<pid_t>& place) {
      pid_t nobody = 0;
      return place.compare_exchange_strong(nobody, getpid());
    };
    require(std::ranges::any_of(allocation->header->importers, claim), CUDA_ERROR_TOO_MANY_PEERS);
    *pdptr = insert(allocation);
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr dptr) {
  return call("cuIpcCloseMemHandle", [&] {
    const auto allocation = allocation_starting_at(dptr, Allocation::Kind::opened);
    require(allocation->context == current_or_null(), CUDA_ERROR_INVALID_CONTEXT);
    if (const std::lock_guard lock(state().mutex); --allocation->opens > 0) return;
    remove(*allocation);
    auto& importers = allocation->header->importers;
    *std::find(importers.begin(), importers.end(), getpid()) = 0;
  });
}
