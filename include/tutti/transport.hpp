// What a transport provides: links, each a bounded, ordered queue of whole messages in both
// directions between two ranks. This interface may change with any release.
#pragma once

#include <poll.h>
#include <tutti/failure.hpp>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace tutti {

// A transport takes at least `link_depth` unreleased messages on each link, so long as those on all
// the links of one Transport hold at most `window_bytes`. Plans are proved against these bounds.
inline constexpr int link_depth = 4;
inline constexpr size_t window_bytes = size_t{1} << 20;
inline constexpr size_t max_message_bytes = size_t{256} << 10;

struct Message {
  uint64_t signature;  // The sender's; it means nothing to the transport.
  size_t size;
  const std::byte* data;  // Null if the bytes have to be fetched.
};

// What a link may do with the bytes that it is asked to send.
enum class Lending : uint8_t {
  copy,         // They may change as soon as `send` returns.
  lend,         // They stay as they are until the link is no longer busy.
  lend_cached,  // The same, and they are likely to lie in the sender's cache.
};

// No method waits, and one thread at a time calls them. What a peer sent before it closed its end
// can still be received.
class Link {
 public:
  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  // Withdraws what was lent: afterwards the link touches none of the caller's memory, and the peer
  // cannot succeed with bytes that it reads from there.
  virtual ~Link() = default;

  // Called whenever the first socket may be readable, until it returns true, and before all the
  // rest.
  virtual bool handshake() = 0;

  // Whether a message of `size` bytes can be sent now, in one of the two ways that follow.
  virtual bool has_room(size_t size) = 0;
  // After `has_room` said no: the link whose peer has to make the room.
  [[nodiscard]] virtual const Link& blocked_by() const { return *this; }
  // The same for links that stage their messages in one pool of memory; null if a link's room is
  // its own. When `has_room` has said yes on several links of a window, there is room for one copy
  // in all. So the caller sends on them in a row, and gives each what the one before has returned.
  [[nodiscard]] virtual const void* window() const { return nullptr; }
  // Returns where the same bytes may best be read for the next link of the same step: in `bytes`,
  // or in a block of the link's that stays readable until the next call on a link of its window.
  // A link takes no room for bytes that lie in its window already.
  virtual const std::byte* send(uint64_t signature, std::span<const std::byte> bytes,
                                Lending lending) = 0;
  // Lends a slot to build a message in. It stays readable until the next `has_room`.
  virtual std::byte* reserve(size_t size) = 0;
  virtual void commit(uint64_t signature) = 0;

  // Busy: something that was sent still needs this rank's memory or its calls to `flush`. That may
  // last until the peer has read it, unless it is an empty message.
  [[nodiscard]] bool busy() const { return busy_; }
  virtual void flush() = 0;
  // Whether all that was sent would reach the peer if this process ended now.
  virtual bool delivered() = 0;

  // The oldest message that has not been released, or null.
  virtual const Message* peek() = 0;
  // The same, but where looking is cheap it may keep looking for about a microsecond.
  virtual const Message* spin_peek() { return peek(); }
  // Gives the bytes of a message that came without, or null while some are missing. They are put at
  // `target` if they have to be copied, or in the link's own memory if `target` is null. Every call
  // for one message names the same target.
  virtual const std::byte* fetch(std::byte* target) = 0;
  // Returns false if the sender withdrew the bytes, in which case what was read is worthless.
  [[nodiscard]] virtual bool release() = 0;
  // Reads no more. A peer's withdrawal may wait for this, so a rank calls it on all its links
  // before it destroys any.
  virtual void stop_reading() {}

  // To sleep: `arm` adds what to poll for, the caller looks once more for what it needs, polls,
  // and calls `disarm`, saying whether any of those entries fired. Room and the end of being busy
  // always wake it; a message does if `receiving` is set.
  virtual void arm(bool receiving, std::vector<pollfd>& entries) = 0;
  virtual void disarm(bool fired) = 0;
  // The peer is gone: an attempt that fails from now on will fail for ever.
  [[nodiscard]] bool closed() const { return closed_; }
  // What went wrong on the way to the peer, if the link knows more than that it is gone.
  [[nodiscard]] const std::string& why_closed() const { return why_closed_; }

 protected:
  void set_busy(bool busy) { busy_ = busy; }
  void set_closed(const std::string& why = {}) {
    if (!closed_) why_closed_ = why;
    closed_ = true;
  }

 private:
  bool busy_ = false;
  bool closed_ = false;
  std::string why_closed_;
};

// Makes links that share one window, and that one thread at a time uses.
class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  // The sockets are one or more non-blocking streams to a peer that has proved who it is, in the
  // same order at both ends, and they outlive the link. This is called on the service thread, while
  // other links may be in use. A link may outlive its transport.
  virtual std::unique_ptr<Link> connect(std::span<const int> sockets) = 0;
};

}  // namespace tutti
