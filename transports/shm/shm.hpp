// The shared-memory transport, for processes and threads of one user on one host.
#pragma once

#include <tutti/transport.hpp>

namespace tutti {

struct ShmOptions {
  // Copy a peer's lent private memory with process_vm_readv, where the kernel allows that.
  bool single_copy = false;
  // Where the count of messages starts. It wraps, and tests start it just short of that.
  uint32_t first_number = 0;
};

// Whether this process may create shared memory.
bool shm_is_usable();
// Its links need one Unix socket each.
std::unique_ptr<Transport> make_shm_transport(const ShmOptions& options);

}  // namespace tutti
