// Takes connections from listeners, and holds them until their first frame has come. A stranger
// gets a bounded share of descriptors, memory and time, and delays nobody.
#pragma once

#include <deque>
#include <vector>

#include "lib/control/frame_stream.hpp"

namespace tutti {

struct Incoming {
  FrameStream frames;
  Frame frame;

  // Tells the caller that it has reached somebody else.
  void reject() { frames.send(Frame({}, {})); }
};

class Acceptor {
 public:
  // The longest request has a report of 51 KiB, two views of 45 KiB each, and a card of 4 KiB.
  static constexpr size_t max_frame_bytes = 192 << 10;

  // Throws if this process has no descriptor left for a caller, who then stays in the backlog.
  void admit(const Descriptor& listener, double time);
  // The callers whose frame is now whole.
  std::vector<Incoming> collect(double time);
  void add_entries(std::vector<pollfd>& entries) const;
  [[nodiscard]] bool empty() const { return waiting_.empty(); }

 private:
  struct Caller {
    FrameStream frames;
    double since;
  };

  std::deque<Caller> waiting_;
};

}  // namespace tutti
