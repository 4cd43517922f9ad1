// Accepts connections, and holds them until their first frame has come. A stranger gets a bounded
// share of descriptors, memory and time, and delays nobody. Another host must use TLS.
#pragma once

#include <deque>
#include <functional>

#include "lib/control/frame_stream.hpp"

namespace tutti {

// An accepted connection and its first frame.
struct Incoming {
  FrameStream frames;
  Frame frame;
  Key session_key;

  // Whether the frame's sender knows `key`. If so, `send` may be used.
  bool authenticate(const Key& key) {
    session_key = frame.session_key(key);
    const TlsSession* tls = frames.stream().tls();
    return frame.verify(key) && (tls == nullptr || tls->identity() == psk_of(key).identity);
  }
  void send(Bytes bytes) { frames.send(Frame(session_key, std::move(bytes))); }
  // Tells the sender that it has reached somebody else.
  void reject() { frames.send(Frame({}, {})); }
};

struct Listener {
  Address address;
  Descriptor socket;
};

// Listens at `host` on the first free one of `ports`, or on any port if none are given.
Listener open_listener(const Address& host, std::span<const int> ports);

class Acceptor {
 public:
  // The longest request has a report of 51 KiB, two views of 45 KiB each, and a card of 4 KiB.
  static constexpr size_t max_frame_bytes = 192 << 10;

  // `keys` gives those that a TLS client may use now.
  explicit Acceptor(std::function<std::vector<Key>()> keys) : keys_(std::move(keys)) {}

  // Throws if this process has no descriptor left. The connection then stays in the backlog.
  void accept(const Descriptor& listener, double time);
  // The connections whose first frame is now whole.
  std::vector<Incoming> collect(double time);
  void add_entries(std::vector<pollfd>& entries) const;
  [[nodiscard]] bool empty() const { return unknown_.empty() && shaking_hands_.empty(); }
  void clear();
  // Whether a caller had none of the keys, or sent plain text from another host.
  [[nodiscard]] bool has_refused() const { return has_refused_; }

 private:
  struct Accepted {
    FrameStream frames;
    double since;
    bool is_new = true;  // Its first byte has yet to come.
  };

  void start_tls(FrameStream& frames) const;
  std::optional<Frame> receive(Accepted& accepted);

  std::function<std::vector<Key>()> keys_;
  // A rank needs a round trip after its TLS hello, in which others must not crowd it out. So each
  // queue has a limit of its own.
  std::deque<Accepted> unknown_;
  std::deque<Accepted> shaking_hands_;
  bool has_refused_ = false;
};

}  // namespace tutti
