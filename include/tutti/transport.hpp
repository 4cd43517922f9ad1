// What a transport provides: links. A link is a bounded, ordered queue of whole messages in both
// directions between two ranks. This header is the whole contract, and conformance_test checks it.
// The interface may change with any release.
#pragma once

#include <poll.h>
#include <sys/socket.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <tutti/failure.hpp>
#include <vector>

namespace tutti {

// A link must take `link_depth` messages before its reader releases any, provided that the
// unreleased messages of its whole window fit in `window_bytes`. Every plan is free of deadlock
// with that much.
inline constexpr int link_depth = 4;
inline constexpr size_t window_bytes = size_t{1} << 20;
inline constexpr size_t max_message_bytes = size_t{256} << 10;

struct Message {
  uint64_t signature;  // Chosen by the sender. It means nothing to the transport.
  size_t size;
  const std::byte* data;  // Null if the bytes have to be fetched.
};

enum class Lending : uint8_t {
  copy,         // The bytes may change as soon as `send` returns.
  lend,         // They stay as they are until the link is no longer busy, so it need not copy them.
  single_copy,  // As `lend`, and saving the copy is worth a system call by the peer.
};

// A pool of memory in which several links stage their messages. When `has_room` has said yes on
// several of them, there is room for one copy in all. So the caller sends on them in a row, and
// gives each link the pointer that the one before has returned.
struct Window {
  std::atomic<int> links = 0;  // How many have ever been made with it.
};

// Memory of a GPU, which no CPU may touch. Its addresses are those of the GPU.
struct DeviceMemory {
  uint64_t start;
  size_t bytes;
  int dma_buf;  // A descriptor for exactly these bytes.
};

// No method blocks, and one thread at a time calls them. What a peer sent before it closed its end
// can still be received.
class Link {
 public:
  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  // Withdraws what was lent: afterwards the link touches none of the caller's memory, and the peer
  // cannot succeed with bytes that it reads from there.
  virtual ~Link() = default;

  // Every link implements these eight.

  // Whether one message of `size` bytes can be sent now.
  virtual bool has_room(size_t size) = 0;
  // Gives a slot in which to build that message, so that `send` need not copy it. The slot must be
  // sent next, and stays readable until the next `has_room`.
  virtual std::byte* reserve(size_t size) = 0;
  // Returns where the next link of the same step may best read the bytes: `bytes` itself, or a copy
  // that stays readable until the next call on a link of this window.
  virtual const std::byte* send(uint64_t signature, std::span<const std::byte> bytes,
                                Lending lending) = 0;
  // Makes progress on what was sent, and updates `busy`.
  virtual void flush() = 0;
  // The oldest message that has not been released, or null.
  virtual const Message* peek() = 0;
  // Returns false if the sender has withdrawn the message, so that what was read is worthless.
  [[nodiscard]] virtual bool release() = 0;
  // To sleep, the caller arms the link, looks once more for what it needs, polls the entries, and
  // disarms the link. Whatever that last look missed must fire an entry: room, the end of being
  // busy, the peer's exit and, if `receiving`, a message.
  virtual void arm(bool receiving, std::vector<pollfd>& entries) = 0;
  virtual void disarm(bool fired) = 0;

  // A link overrides these only if it needs to.

  // Gives the bytes of a message that came without them, or null while some are missing. If they
  // have to be copied they go to `target`, which is the same in every call for one message, or to
  // the link's own memory if `target` is null.
  virtual const std::byte* fetch(std::byte* /*target*/) { return nullptr; }
  // Like `peek`, but may keep looking for about a microsecond.
  virtual const Message* spin_peek() { return peek(); }
  // Whether all that was sent would reach the peer if this process ended now.
  virtual bool delivered() {
    flush();
    return !busy();
  }
  // Leaves the peer's lent memory for good. The peer's destructor may wait for that, so a rank
  // calls this on all its links before it destroys any.
  virtual void stop_reading() {}

  // GPUDirect. Returns whether the link's NIC can reach the memory, which outlives the link. If
  // both ends have said yes, the next two work on bytes within it.
  virtual bool attach(const DeviceMemory& /*memory*/) { return false; }
  // Like `send` with Lending::lend, after `has_room(size)`. The message arrives without its bytes.
  virtual void send_from_device(uint64_t /*signature*/, uint64_t /*address*/, size_t /*size*/) {}
  // Like `fetch`, for such a message. Returns whether all its bytes are at the address.
  virtual bool fetch_to_device(uint64_t /*address*/) { return false; }

  // Whether something that was sent still needs this rank's memory or its calls to `flush`. That
  // may last until the peer has read the message, unless the message is empty.
  [[nodiscard]] bool busy() const { return busy_; }
  // Whether the peer is gone, so that an attempt which fails now will fail for ever.
  [[nodiscard]] bool closed() const { return closed_; }
  // What went wrong on the way to the peer, if the link knows more than that the peer is gone.
  [[nodiscard]] const std::string& why_closed() const { return why_closed_; }
  // Null if the link's room is its own.
  [[nodiscard]] const Window* window() const { return window_; }
  // After `has_room` said no: the link of this window whose peer has to make the room.
  [[nodiscard]] const Link& blocked_by() const { return *blocked_by_; }

 protected:
  void set_busy(bool busy) { busy_ = busy; }
  void set_closed(const std::string& why = {}) {
    if (!closed_) why_closed_ = why;
    closed_ = true;
  }
  void set_window(const Window* window) { window_ = window; }
  void set_blocked_by(const Link& link) { blocked_by_ = &link; }

 private:
  bool busy_ = false;
  bool closed_ = false;
  const Window* window_ = nullptr;
  const Link* blocked_by_ = this;
  std::string why_closed_;
};

struct LinkRequest {
  // One or more non-blocking streams to a peer that has proved who it is, in the same order at both
  // ends. They outlive the link.
  std::span<const int> sockets;
  // Only links with the same number and channel may share a window, and 0 shares none.
  uint32_t window = 0;
  // Only for shm, which links two threads of one process with no socket.
  const struct InProcess* in_process = nullptr;
  // The path's bandwidth times its round trip, or 0 if the path is short. Both ends get the same
  // value. A link should keep that much on its way, and not wait a round trip for each message.
  size_t flight_bytes = 0;
  // Two ranks may have a link for each of several channels, which different threads drive.
  int channel = 0;
  // Only for tcp: the TLS session of each socket, or none if the data travel as plain text.
  std::span<class TlsSession* const> sessions;
  // Equal at both ends, and consecutive for a host's ranks and for a pair's channels. A transport
  // with many NICs spreads its links over them by this number.
  size_t spread = 0;
};

// A network interface, or a port of an RDMA device.
struct NetworkPort {
  std::string name;
  int mtu = 0;
};

// A link with its set-up, which the library runs before any other call.
class TransportLink : public Link {
 public:
  explicit TransportLink(const LinkRequest& request) : socket_(request.sockets.front()) {}

  // What a module's other end needs in order to reach this one: any bytes, at most 64 KiB.
  [[nodiscard]] virtual std::string address() const { return {}; }
  // Called until it returns true, whenever the socket may be readable. Throws if the ends do not
  // suit each other. A module's runs on a thread of its own, and may block.
  virtual bool join(std::string_view /*peer_address*/) { return true; }
  // For tutti-info, after `join`: the ports by which a module's end sends, if it knows them.
  [[nodiscard]] virtual std::vector<NetworkPort> ports() const { return {}; }
  // The library uses a module's socket for the test of the path. It calls this when that is over,
  // and from then on `own_socket` is valid.
  void give_socket() { owns_socket_ = true; }

 protected:
  // For networks that cannot show the peer's exit themselves, which the socket can.
  [[nodiscard]] pollfd hang_up_entry() const { return {socket_, POLLRDHUP, 0}; }
  [[nodiscard]] bool peer_is_gone() const {
    pollfd entry = hang_up_entry();
    return poll(&entry, 1, 0) == 1;
  }
  void hang_up() const { shutdown(own_socket(), SHUT_WR); }
  [[nodiscard]] int own_socket() const { return owns_socket_ ? socket_ : -1; }

 private:
  int socket_;
  bool owns_socket_ = false;
};

// The factory of one rank's links. The service thread calls it while other threads use its earlier
// links, and a link may outlive it. Links that share no window may be used at the same time.
class Transport {
 public:
  virtual ~Transport() = default;
  virtual std::unique_ptr<TransportLink> connect(const LinkRequest& request) = 0;
};

}  // namespace tutti
