// Follows the kernel of the current call while the proxy serves its links: which peer it waits for,
// whether it has met another call, and when it may resume after it has yielded.
#pragma once

#include "lib/gpu/control_block.hpp"
#include "lib/gpu/proxy.hpp"

namespace tutti::device {

class KernelWatch {
 public:
  KernelWatch(ControlBlock& control, PeerLinks& links, const Topology& topology)
      : control_(control),
        links_(links),
        takes_turns_(topology.takes_turns),
        proxy_(links, topology),
        seen_news_(topology.links.size()) {}

  // Returns whether the kernel or the proxy has moved. Throws a BadMessage that the kernel has met.
  bool advance();

  // These three mean what those of Executor do. The peer is -1 while no block waits for one.
  [[nodiscard]] LinkId awaited_link() const;
  [[nodiscard]] std::optional<LinkId> find_lost_link() const;
  bool confirms_wait();

 private:
  bool observe();
  [[nodiscard]] bool is_closed(int peer) const;
  [[nodiscard]] std::optional<size_t> waiting_block() const;

  ControlBlock& control_;
  PeerLinks& links_;
  const bool takes_turns_;
  Proxy proxy_;
  uint64_t progress_ = 0;
  std::array<BlockWait, cuda::max_channels> waits_{};
  std::vector<uint64_t> seen_news_;  // By peer, as of the last time that the kernel was resumed.
  std::optional<uint64_t>
      suspected_at_;  // The beats of the waiting block, when a loss was suspected.
  size_t suspected_block_ = 0;
};

}  // namespace tutti::device
