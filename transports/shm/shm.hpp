// The shared-memory transport, for processes and threads of one user on one host.
#pragma once

#include <tutti/transport.hpp>

#include "transports/shm/peer.hpp"

namespace tutti {

struct ShmOptions {
  // Copy a peer's lent private memory with process_vm_readv, where the kernel allows that.
  bool single_copy = false;
  // Where the count of messages starts. It wraps, and tests start it just short of that.
  uint32_t first_number = 0;
  // No link will lead to another process, so the arena needs no file.
  bool only_threads = false;
};

class Arena;

class ShmTransport final : public Transport {
 public:
  explicit ShmTransport(const ShmOptions& options);

  // Over one Unix socket.
  std::unique_ptr<Link> connect(std::span<const int> sockets) override;
  // Over a stream within this process, which outlives the link. Such a link takes no descriptor and
  // adds no entry in `arm`: its peer rings `doorbell`, for which every sleeper must poll.
  std::unique_ptr<Link> connect_thread(ByteStream& stream,
                                       std::shared_ptr<const Doorbell> doorbell);

 private:
  ShmOptions options_;
  SharedRegion arena_region_;
  std::shared_ptr<Arena> arena_;
};

// Whether this process may create shared memory.
bool shm_is_usable();
std::unique_ptr<ShmTransport> make_shm_transport(const ShmOptions& options);

}  // namespace tutti
