// NCCL's allocator and registration. A window is only a registration, as it is in NCCL on a machine
// without symmetric memory.
#include "compat/nccl/abi.hpp"
#include "compat/nccl/comm.hpp"

namespace tutti::nccl {
namespace {

Registration* register_with(ncclComm_t comm, void* memory, size_t bytes) {
  Comm& owner = Comm::of(comm);
  return bytes == 0 ? nullptr : owner.add_registration(memory, bytes);
}

void deregister_from(ncclComm_t comm, Registration* registration) {
  Comm& owner = Comm::of(comm);
  if (registration != nullptr) owner.remove_registration(registration);
}

}  // namespace

ncclResult_t ncclMemAlloc(void** memory, size_t bytes) {
  return guarded(__func__, [&] {
    required(memory, "ptr") = nullptr;
    if (bytes == 0) return;
    if (has_gpu()) {
      *memory = allocate_on_device(bytes);
    } else if (const tutti_status status = abi().mem_alloc(bytes, memory); status != TUTTI_OK) {
      throw Error(error_of(status).result, abi().last_error());
    }
  });
}

ncclResult_t ncclMemFree(void* memory) {
  return guarded(__func__, [&] {
    if (memory == nullptr) return;
    memory_of(memory) == TUTTI_MEMORY_CUDA ? free_on_device(memory) : check(abi().mem_free(memory));
  });
}

ncclResult_t ncclCommRegister(ncclComm_t comm, void* memory, size_t bytes, void** handle) {
  return guarded(__func__, [&] {
    required(handle, "handle") = nullptr;
    *handle = register_with(comm, memory, bytes);
  });
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle) {
  return guarded(__func__, [&] { deregister_from(comm, static_cast<Registration*>(handle)); });
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* memory, size_t bytes,
                                    ncclWindow_t* window, int /*flags*/) {
  return guarded(__func__, [&] {
    required(window, "win") = nullptr;
    *window = register_with(comm, memory, bytes);
  });
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) {
  return guarded(__func__, [&] { deregister_from(comm, window); });
}

}  // namespace tutti::nccl
