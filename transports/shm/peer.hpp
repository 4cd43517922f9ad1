// All that a shared-memory link does outside its ring: it swaps memory with the other end, wakes
// it, and learns that it has gone. A process is reached through a Unix socket, and a thread of this
// process through no descriptor at all. No process id decides which of the two a peer is, since ids
// repeat between namespaces and some sandboxes report wrong ones.
#pragma once

#include <optional>

#include "lib/os/byte_stream.hpp"
#include "lib/os/mapping.hpp"

namespace tutti {

// Memory that a link's peer will read. `file` is null if the peer is a thread.
struct SharedRegion {
  static SharedRegion create(const char* name, size_t size, bool for_processes);

  std::shared_ptr<std::byte> data;
  size_t size = 0;
  std::shared_ptr<const Descriptor> file;
};

// What one end shows to the other.
struct EndRegions {
  SharedRegion ring;
  SharedRegion arena;
};

class ShmPeer {
 public:
  static std::unique_ptr<ShmPeer> process(int socket, EndRegions own);
  // The peer rings `doorbell` to wake this end.
  static std::unique_ptr<ShmPeer> thread(ByteStream& stream, EndRegions own,
                                         std::shared_ptr<const Doorbell> doorbell);

  ShmPeer() = default;
  ShmPeer(const ShmPeer&) = delete;
  ShmPeer& operator=(const ShmPeer&) = delete;
  virtual ~ShmPeer() = default;

  // Serves TransportLink::join. It may be called again after it has thrown for lack of descriptors.
  virtual bool handshake() = 0;
  virtual void wake() = 0;
  virtual void arm(std::vector<pollfd>& entries) = 0;
  // Ends a sleep. Returns false if the peer has gone.
  virtual bool disarm(bool fired) = 0;
  // Copies from a process's private memory, and returns whether that worked.
  [[nodiscard]] virtual bool copy(std::span<std::byte> /*to*/, const void* /*from*/) {
    return false;
  }

  bool is_thread = false;
  // These are set by the handshake.

  std::byte* ring = nullptr;
  const std::byte* arena = nullptr;
  std::optional<Mapping> heap;  // Only if the peer is a process.
};

}  // namespace tutti
