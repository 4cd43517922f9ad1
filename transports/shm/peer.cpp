#include "transports/shm/peer.hpp"

#include <unistd.h>

#include <chrono>
#include <utility>

#include "lib/os/heap.hpp"
#include "lib/os/invariant.hpp"
#include "lib/os/lazy_memory.hpp"
#include "lib/os/socket.hpp"

namespace tutti {
namespace {

// Whoever reads `nonce` at `address` in some process has found the sender of this message.
struct PeerInfo {
  const uint64_t* address;
  uint64_t nonce;
  int64_t process;  // In the sender's own namespace.
};

// Where a sandbox denies random numbers, the time in nanoseconds will do.
uint64_t make_nonce() {
  uint64_t nonce = 0;
  if (getentropy(&nonce, sizeof nonce) == 0) return nonce;
  return std::chrono::steady_clock::now().time_since_epoch().count();
}

class ProcessPeer final : public ShmPeer {
 public:
  ProcessPeer(int socket, EndRegions own) : socket_(socket), own_(std::move(own)) {
    invariant(own_.ring.file && own_.arena.file, "memory for another process lies in a file");
  }

  // Receiving comes first, since that lowers the count of descriptors in flight, which may be what
  // keeps either end from sending.
  bool handshake() override {
    if (ring == nullptr) receive();
    if (own_.ring.file) send();
    return ring != nullptr;
  }

  void wake() override { write_some(socket_, std::array{std::byte{}}); }
  void arm(std::vector<pollfd>& entries) override { entries.push_back({socket_, POLLIN, 0}); }

  bool disarm(bool fired) override {
    std::array<std::byte, 64> wakeups{};
    return !fired || read_some(socket_, wakeups).has_value();
  }

  // No call is made before the first copy, since a sandbox may end a process for it.
  bool copy(std::span<std::byte> to, const void* from) override {
    if (process_) return read_from(*process_, to, from);
    for (const pid_t guess : {credentials_of(socket_).pid, claimed_process_}) {
      if (!read_from(guess, {}, nullptr)) continue;
      process_ = guess;
      return read_from(guess, to, from);
    }
    return false;
  }

 private:
  // Each copy reads the nonce too, since the id of a peer that was killed may pass to a stranger.
  [[nodiscard]] bool read_from(pid_t process, std::span<std::byte> to, const void* from) const {
    uint64_t nonce = 0;
    const std::array<iovec, 2> local{{{to.data(), to.size()}, {&nonce, sizeof nonce}}};
    const std::array<iovec, 2> remote{{{const_cast<void*>(from), to.size()},
                                       {const_cast<uint64_t*>(nonce_address_), sizeof nonce}}};
    const ssize_t copied = process_vm_readv(process, local.data(), 2, remote.data(), 2, 0);
    return copied == static_cast<ssize_t>(to.size() + sizeof nonce) && ~nonce == inverted_nonce_;
  }
  void send() {
    const PeerInfo info{&own_nonce_, own_nonce_, getpid()};
    const std::array files{own_.ring.file->get(), own_.arena.file->get(),
                           per_process<Heap>().file().get()};
    send_files(socket_, std::as_bytes(std::span(&info, 1)), files);
    own_.ring.file = own_.arena.file = nullptr;
  }

  void receive() {
    PeerInfo info{};
    const auto files = receive_files(socket_, std::as_writable_bytes(std::span(&info, 1)), 3);
    if (files.empty()) return;
    if (size_of_file(files[0]) != own_.ring.size || size_of_file(files[1]) != own_.arena.size) {
      throw Failure(TUTTI_SYSTEM_ERROR, "a peer's shared memory has the wrong size");
    }
    heap.emplace(files[2], 0, getpagesize(), false);
    arena = arena_mapping_.emplace(files[1], 0, own_.arena.size, false).data();
    ring = ring_mapping_.emplace(files[0], 0, own_.ring.size, true).data();
    nonce_address_ = info.address;
    inverted_nonce_ = ~info.nonce;
    claimed_process_ = static_cast<pid_t>(info.process);
  }

  const int socket_;
  EndRegions own_;  // Its files are dropped once they have been sent.

  const uint64_t own_nonce_ = make_nonce();

  pid_t claimed_process_ = 0;
  std::optional<pid_t> process_;
  const uint64_t* nonce_address_ = nullptr;
  uint64_t inverted_nonce_ = 0;  // Inverted, so that a read of this very process never finds it.
  std::optional<Mapping> ring_mapping_;
  std::optional<Mapping> arena_mapping_;
};

class ThreadPeer final : public ShmPeer {
 public:
  ThreadPeer(ByteStream& stream, EndRegions own, std::shared_ptr<const Doorbell> doorbell)
      : stream_(stream), own_(std::make_shared<Side>()) {
    is_thread = true;
    own.ring.file = own.arena.file = nullptr;
    own_->regions = std::move(own);
    own_->doorbell = std::move(doorbell);
  }

  ~ThreadPeer() override {
    own_->gone = true;
    if (theirs_) theirs_->doorbell->ring();
  }

  bool handshake() override {
    if (!std::exchange(sent_, true)) stream_.send_object(own_);
    theirs_ = std::static_pointer_cast<Side>(stream_.receive_object());
    if (!theirs_) return false;
    ring = theirs_->regions.ring.data.get();
    arena = theirs_->regions.arena.data.get();
    return true;
  }

  void wake() override { theirs_->doorbell->ring(); }

  // The doorbell ring that announced the peer's exit may have been cleared before this link was in
  // use.
  void arm(std::vector<pollfd>& /*entries*/) override {
    if (theirs_->gone) own_->doorbell->ring();
  }

  bool disarm(bool /*fired*/) override { return !theirs_->gone; }

 private:
  // A Side outlives its link for as long as the other end holds it, so what was sent stays
  // readable.
  struct Side {
    EndRegions regions;
    std::shared_ptr<const Doorbell> doorbell;
    std::atomic<bool> gone = false;
  };

  ByteStream& stream_;
  std::shared_ptr<Side> own_;
  std::shared_ptr<Side> theirs_;
  bool sent_ = false;
};

}  // namespace

// The kernel merges neighbouring private mappings, so those of n² links between threads stay far
// below vm.max_map_count.
SharedRegion SharedRegion::create(const char* name, size_t size, bool for_processes) {
  if (!for_processes) {
    const auto memory = std::make_shared<LazyMemory>(size);
    return {{memory, memory->data()}, size};
  }
  Descriptor file = create_memory_file(name, size);
  if (!file) throw system_failure("create shared memory");
  const auto mapping = std::make_shared<Mapping>(file, 0, size, true);
  return {{mapping, mapping->data()}, size, std::make_shared<Descriptor>(std::move(file))};
}

std::unique_ptr<ShmPeer> ShmPeer::process(int socket, EndRegions own) {
  return std::make_unique<ProcessPeer>(socket, std::move(own));
}

std::unique_ptr<ShmPeer> ShmPeer::thread(ByteStream& stream, EndRegions own,
                                         std::shared_ptr<const Doorbell> doorbell) {
  return std::make_unique<ThreadPeer>(stream, std::move(own), std::move(doorbell));
}

}  // namespace tutti
