// Follows a communicator's collectives on CUDA memory from the host. It serves the launches that
// have no program, finds out why a kernel stands still, and ends a call's handle once the stream
// has passed it. A replay needs no entry here, unless it is served.
#pragma once

#include <deque>

#include "lib/engine/stall_monitor.hpp"
#include "lib/engine/work.hpp"
#include "lib/gpu/gpu_executor.hpp"
#include "lib/gpu/graph.hpp"

namespace tutti::device {

class Calls {
 public:
  // Ends one part of a work. The work is null for the part that stands for set-up.
  using Finish = std::function<void(Work*, const Failure*)>;

  struct Entry {
    WorkHandle work;
    Operation operation;  // It points into the work.
    uint64_t ticket = 0;  // These two are those of the cuda::Launch.
    uint32_t request = 0;
    std::shared_ptr<Graph> graph;
    PinnedHeap::Block blocks;
  };

  Calls(ControlPlane& control, Links& links, RankMemory& memory, Mapper& mapper, Finish finish);

  // Any thread may call these.

  // Comes before the first `add`, and adds one part.
  void begin_set_up(double timeout) { set_up_timeout_ = timeout; }
  // Null until set-up is done.
  [[nodiscard]] std::shared_ptr<Programs> programs() const;
  // An entry with a ticket is one part.
  void add(Entry entry);
  // No launch from this ticket on will ever end.
  void abandon(uint64_t from_ticket) {
    abandoned_from_ = std::min<uint64_t>(abandoned_from_, from_ticket);
  }
  // The ranks that took part in the last call, or null if one on host memory has come since.
  [[nodiscard]] Mask active() const;

  // Only the lane's driver calls these. They mean what those of Lane do.

  bool advance();
  void check_stall(bool is_draining);
  [[nodiscard]] bool awaits_message(LinkId link) const {
    return is_running() && executor_->awaits_message(link);
  }
  bool discard(const Failure& cause);
  [[nodiscard]] bool is_in_call() const { return control_block_.is_in_call(); }
  // Whether a kernel depends on how soon the lane is advanced.
  [[nodiscard]] bool needs_proxy() const { return needs_proxy_ || served_ != nullptr; }
  void forget_destroyed_graphs();

 private:
  [[nodiscard]] bool is_running() const {
    return set_up_timeout_ > 0 && (!survives_ || current_ != nullptr);
  }
  void publish(std::shared_ptr<Programs> programs);
  std::string label_of(const Call& call);
  bool update_history();
  void await_logged_call();
  bool begin_next();
  void begin(const Operation& operation);
  bool execute();
  void end_served();
  // Ends the plain calls up to the first ticket well, and those up to the second badly.
  bool retire(uint64_t succeeded, uint64_t failed, const Failure* cause);

  ControlPlane& control_;
  const bool survives_;
  const Finish finish_;
  ControlBlock control_block_;
  const std::unique_ptr<Executor> executor_;
  StallMonitor monitor_;
  std::atomic<double> set_up_timeout_ = 0;
  std::atomic<uint64_t> abandoned_from_ = UINT64_MAX;

  // Only the driver touches these.
  bool is_set_up_ = false;
  bool needs_proxy_ = true;

  bool has_failed_call_ = false;
  const Entry* served_ = nullptr;  // The launch that waits for orders.
  const Operation* current_ = nullptr;
  Operation set_up_barrier_;
  std::optional<uint32_t> admission_;  // The epoch of the last one that the history has followed.

  mutable std::mutex mutex_;
  std::shared_ptr<Programs> programs_;
  std::deque<Entry> plain_;
  std::map<uint32_t, Entry> captured_;                        // By request.
  std::array<std::pair<uint64_t, std::string>, 256> labels_;  // By Call::detail.
  Mask active_;
  uint64_t active_at_ = 0;  // The progress of the host's history at that time.
};

}  // namespace tutti::device
