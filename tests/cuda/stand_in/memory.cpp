// Device memory, memory pools, pinned memory and CUDA IPC.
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
  void* start = mmap(nullptr, bytes + page_bytes, PROT_NONE,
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

// The bytes come first in the file, so that the file can serve as a dma-buf.
size_t header_offset(size_t size) { return (size + page_bytes - 1) / page_bytes * page_bytes; }
size_t file_bytes(size_t size) { return header_offset(size) + sizeof(Header); }

void map_private(Allocation& allocation) {
  void* start =
      mmap(nullptr, allocation.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(start != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  allocation.bytes = static_cast<std::byte*>(start);
  std::memset(start, garbage, std::min(allocation.size, garbage_bytes));
}

void map_file(Allocation& allocation) {
  void* start = mmap(nullptr, file_bytes(allocation.size), PROT_READ | PROT_WRITE, MAP_SHARED,
                     allocation.file, 0);
  require(start != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  allocation.bytes = static_cast<std::byte*>(start);
  allocation.header = reinterpret_cast<Header*>(allocation.bytes + header_offset(allocation.size));
  allocation.inode = inode_of(allocation.file);
  allocation.start = reserve(allocation.size);
}

CUdeviceptr insert(const std::shared_ptr<Allocation>& allocation) {
  const std::lock_guard lock(state().mutex);
  state().allocations[allocation->start] = allocation;
  return allocation->start;
}

void remove(Allocation& allocation) {
  allocation.usable = false;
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

// Pinned memory is mapped in every context.
void may_wait_for_all() {
  for (CUctx_st& context : state().contexts) may_wait_for(context);
}

int device_at(const CUmemLocation& location) {
  require(location.type == CU_MEM_LOCATION_TYPE_DEVICE, CUDA_ERROR_NOT_SUPPORTED);
  require(location.id >= 0 && location.id < devices, CUDA_ERROR_INVALID_VALUE);
  return location.id;
}

bool can_access(const CUctx_st& context, const Allocation& allocation) {
  using enum Allocation::Kind;
  // With unified addressing, every context can access the pinned memory of every other.
  if (allocation.context == &context || allocation.kind == pinned) return true;
  if (allocation.kind == pooled) return allocation.pool->access[context.device];
  return allocation.kind == allocated && context.peer_access[allocation.device];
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
  if (bytes != nullptr && kind != Kind::registered)
    munmap(bytes, file >= 0 ? file_bytes(size) : size);
  if (file >= 0) close(file);
}

std::shared_ptr<Allocation> allocation_at(CUdeviceptr address) {
  const std::lock_guard lock(state().mutex);
  const auto next = state().allocations.upper_bound(address);
  if (next == state().allocations.begin()) return nullptr;
  const std::shared_ptr<Allocation>& allocation = std::prev(next)->second;
  return address - allocation->start < allocation->size ? allocation : nullptr;
}

std::shared_ptr<Allocation> accessible_allocation(CUdeviceptr address, size_t bytes) {
  const CUctx_st& context = running_context();
  std::shared_ptr<Allocation> allocation = allocation_at(address);
  require(allocation && allocation->offers(address, bytes) && can_access(context, *allocation),
          CUDA_ERROR_ILLEGAL_ADDRESS);
  return allocation;
}

std::byte* translate(CUdeviceptr address, size_t bytes) {
  const std::shared_ptr<Allocation> allocation = accessible_allocation(address, bytes);
  return allocation->bytes + (address - allocation->start);
}

}  // namespace tutti::stand_in

using namespace tutti::stand_in;

size_t stand_in_allocations() {
  const std::lock_guard lock(state().mutex);
  return state().allocations.size();
}

size_t stand_in_bytes_read(CUdeviceptr allocation) {
  return allocation_at(allocation)->header->bytes_read;
}

CUresult cuMemAlloc(CUdeviceptr* dptr, size_t bytesize) {
  return call("cuMemAlloc", [&] {
    unsafe_call();
    may_wait_for(current());
    const auto allocation = new_allocation(Allocation::Kind::allocated, bytesize);
    allocation->file = memfd_create("device memory", MFD_CLOEXEC);
    require(ftruncate(allocation->file, file_bytes(bytesize)) == 0, CUDA_ERROR_OUT_OF_MEMORY);
    map_file(*allocation);
    std::memset(allocation->bytes, garbage, std::min(bytesize, garbage_bytes));
    *dptr = insert(allocation);
  });
}

CUresult cuMemFree(CUdeviceptr dptr) {
  return call("cuMemFree", [&] {
    unsafe_call();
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

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* poolProps) {
  return call("cuMemPoolCreate", [&] {
    require(poolProps->allocType == CU_MEM_ALLOCATION_TYPE_PINNED, CUDA_ERROR_INVALID_VALUE);
    require(poolProps->handleTypes == CU_MEM_HANDLE_TYPE_NONE, CUDA_ERROR_NOT_SUPPORTED);
    const int device = device_at(poolProps->location);
    unsafe_call();
    const std::lock_guard lock(state().mutex);
    *pool = &state().pools.emplace_back();
    (*pool)->device = device;
  });
}

CUresult cuMemPoolSetAccess(CUmemoryPool pool, const CUmemAccessDesc* map, size_t count) {
  return call("cuMemPoolSetAccess", [&] {
    unsafe_call();
    for (const CUmemAccessDesc& entry : std::span(map, count)) {
      const int device = device_at(entry.location);
      require(entry.flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE, CUDA_ERROR_NOT_SUPPORTED);
      require(device == pool->device || !modes().no_peer_access,
              CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
      may_wait_for(state().contexts[pool->device]);
      may_wait_for(state().contexts[device]);
      pool->access[device] = true;
    }
  });
}

// The stand-in has no nodes that allocate or free, so these two refuse a stream in a capture.
CUresult cuMemAllocFromPoolAsync(CUdeviceptr* dptr, size_t bytesize, CUmemoryPool pool,
                                 CUstream hStream) {
  return call("cuMemAllocFromPoolAsync", [&] {
    refuse_capture(current_stream(hStream));
    unsafe_call();
    const auto allocation = new_allocation(Allocation::Kind::pooled, bytesize);
    allocation->pool = pool;
    allocation->device = pool->device;
    allocation->context = &state().contexts[pool->device];
    allocation->usable = false;
    map_private(*allocation);
    allocation->start = reserve(bytesize);
    submit(hStream, [allocation] { allocation->usable = true; });
    *dptr = insert(allocation);
  });
}

CUresult cuMemFreeAsync(CUdeviceptr dptr, CUstream hStream) {
  return call("cuMemFreeAsync", [&] {
    refuse_capture(current_stream(hStream));
    unsafe_call();
    const auto allocation = allocation_starting_at(dptr, Allocation::Kind::pooled);
    require(!allocation->free_is_queued.exchange(true), CUDA_ERROR_INVALID_VALUE);
    submit(hStream, [allocation] { remove(*allocation); });
  });
}

CUresult cuMemHostAlloc(void** pp, size_t bytesize, unsigned /*Flags*/) {
  return call("cuMemHostAlloc", [&] {
    unsafe_call();
    may_wait_for_all();
    const auto allocation = new_allocation(Allocation::Kind::pinned, bytesize);
    map_private(*allocation);
    *pp = allocation->bytes;
    allocation->start = reinterpret_cast<CUdeviceptr>(*pp);
    insert(allocation);
  });
}

CUresult cuMemFreeHost(void* p) {
  return call("cuMemFreeHost", [&] {
    unsafe_call();
    may_wait_for_all();
    const auto allocation =
        allocation_starting_at(reinterpret_cast<CUdeviceptr>(p), Allocation::Kind::pinned);
    synchronize(current());
    remove(*allocation);
  });
}

// The device knows registered memory by another address, as it may with the real driver.
CUresult cuMemHostRegister(void* p, size_t bytesize, unsigned Flags) {
  return call("cuMemHostRegister", [&] {
    unsafe_call();
    may_wait_for(current());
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
    unsafe_call();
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

// A file cannot begin in the middle of another, so the range must begin where its allocation does.
CUresult cuMemGetHandleForAddressRange(void* handle, CUdeviceptr dptr, size_t size,
                                       CUmemRangeHandleType handleType, unsigned long long flags) {
  return call("cuMemGetHandleForAddressRange", [&] {
    const auto allocation = allocation_starting_at(dptr, Allocation::Kind::allocated);
    require(allocation->context == &current(), CUDA_ERROR_INVALID_CONTEXT);
    require(handleType == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD && flags == 0 && size > 0 &&
                size % page_bytes == 0 && size <= allocation->size,
            CUDA_ERROR_INVALID_VALUE);
    const int descriptor = fcntl(allocation->file, F_DUPFD_CLOEXEC, 0);
    require(descriptor >= 0, CUDA_ERROR_OPERATING_SYSTEM);
    *static_cast<int*>(handle) = descriptor;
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
    unsafe_call();
    may_wait_for(current());
    Handle its{};
    std::memcpy(&its, &handle, sizeof its);
    require(Flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, CUDA_ERROR_INVALID_VALUE);
    require(its.process != getpid(), CUDA_ERROR_INVALID_CONTEXT);
    require(its.device == current().device || !modes().no_peer_access,
            CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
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
    unsafe_call();
    may_wait_for(*allocation->context);
    if (const std::lock_guard lock(state().mutex); --allocation->opens > 0) return;
    remove(*allocation);
    auto& importers = allocation->header->importers;
    *std::find(importers.begin(), importers.end(), getpid()) = 0;
  });
}
