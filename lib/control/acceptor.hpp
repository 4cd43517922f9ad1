// Accepts connections, and holds them until their first frame has come. A stranger gets a bounded
// share of descriptors, memory and time, and delays nobody.
#pragma once

#include <deque>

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
    return frame.verify(key);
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

  // Throws if this process has no descriptor left. The connection then stays in the backlog.
  void accept(const Descriptor& listener, double time);
  // The connections whose first frame is now whole.
  std::vector<Incoming> collect(double time);
  void add_entries(std::vector<pollfd>& entries) const;
  [[nodiscard]] bool empty() const { return waiting_.empty(); }

 private:
  struct Accepted {
    FrameStream frames;
    double since;
  };

  std::deque<Accepted> waiting_;
};

}  // namespace tutti
