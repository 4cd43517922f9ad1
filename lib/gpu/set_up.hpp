// Finds the topology of the ranks' GPUs, in a communicator's first collective on CUDA memory and
// again in each epoch. Like an executor it never blocks. It is two allgathers on the host: of the
// cards, and of what each rank could reach. No kernel uses the links between the two, so that is
// when they are emptied.
#pragma once

#include "lib/gpu/control_block.hpp"
#include "lib/gpu/mapper.hpp"
#include "lib/host/host_executor.hpp"

namespace tutti::device {

// What the GPU executors of all epochs share.
struct RankParts {
  const Context& context;
  RankMemory& memory;
  ControlBlock& control;
  Mapper& mapper;
};

class SetUp {
 public:
  SetUp(RankParts parts, PeerLinks& links, HostExecutor& host, const std::vector<int>& ranks);

  // Returns true once, when `findings` is complete.
  bool advance();
  [[nodiscard]] const Findings& findings() const { return findings_; }

  // These mean what those of Executor do.
  [[nodiscard]] bool moved() const { return moved_; }
  [[nodiscard]] bool uses_host() const {
    return phase_ == Phase::cards || phase_ == Phase::results;
  }
  // Unless it uses the host executor.
  [[nodiscard]] LinkId awaited_link() const { return awaited_link_; }

 private:
  enum class Phase : uint8_t { stopping, cards, reaching, results };

  void gather(Phase phase, const void* in, void* out, size_t bytes);
  void begin_reaching();
  bool reach();
  [[nodiscard]] bool is_mapped(int peer) const;
  [[nodiscard]] bool is_direct(int peer) const;
  // A call may end with an announcement, and could not wait for a link to a peer that has left.
  [[nodiscard]] bool needs_link(int peer) const {
    return is_direct(peer) || (takes_turns_ && is_mapped(peer));
  }

  const RankParts parts_;
  PeerLinks& links_;
  HostExecutor& host_;
  Findings findings_;
  Phase phase_ = Phase::stopping;
  bool moved_ = false;
  bool takes_turns_ = false;
  LinkId awaited_link_;
  Operation allgather_;
  std::optional<Deadline> patience_;
  const size_t row_bytes_;
  std::vector<uint8_t> row_;  // A bit for each rank that this one reaches.
  std::vector<uint8_t> rows_;
};

}  // namespace tutti::device
