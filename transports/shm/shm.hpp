// The shared-memory transport, for processes and threads of one user on one host.
#pragma once

#include <tutti/transport.hpp>

#include "lib/os/byte_stream.hpp"

namespace tutti {

// When a process copies its peer's lent private memory with process_vm_readv, where the kernel
// allows that. `on_request` means for Lending::single_copy alone.
enum class SingleCopy : uint8_t { never, on_request, always };

struct ShmOptions {
  SingleCopy single_copy = SingleCopy::on_request;
  // Where the count of messages starts. It wraps, and tests start it just short of that.
  uint32_t first_number = 0;
};

// The way to a peer that is a thread of this process. Such a link takes no descriptor, and adds no
// entry in `arm`: its peer rings `doorbell`, for which every sleeper must poll.
struct InProcess {
  ByteStream& stream;  // It must last until the link has joined.
  std::shared_ptr<const Doorbell> doorbell;
  // Whether all other links of the window will be to threads too, so that the arena needs no file.
  std::function<bool()> is_window_in_process;
};

// A link to another process takes one Unix socket. Throws TUTTI_UNSUPPORTED if this process may not
// create shared memory.
std::unique_ptr<Transport> make_shm_transport(const ShmOptions& options);

}  // namespace tutti
