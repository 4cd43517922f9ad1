// Carries a collective through the loss of ranks. The call moves its data, with its input kept, and
// then commits with a barrier. If the epoch ends first, the next view says which it is: some rank
// had passed the barrier, so all hold the result, or none had, and all repeat the call.
#pragma once

#include "lib/control/endpoint.hpp"
#include "lib/engine/links.hpp"
#include "lib/engine/work.hpp"
#include "lib/host/host_executor.hpp"
#include "lib/host/plan_cache.hpp"

namespace tutti {

// The call that asks for newcomers. Its one byte tells the caller whether any had applied.
inline constexpr Call admission_call{
    .collective = Collective::allreduce, .op = TUTTI_MAX, .count = 1, .detail = ~uint64_t{0}};
inline constexpr std::string_view admission_label = "admit";

class CommitLoop {
 public:
  // It takes over the lane's links, repertoire and executor, and renews them in each epoch.
  CommitLoop(Member& member, Links& links, PlanCache& plan_cache, Executor& executor);

  // As an executor's.
  void start(const Operation& operation, uint64_t signature);
  bool advance(Backoff* backoff);
  [[nodiscard]] bool moved() const { return moved_; }

  // The call waits for the next view, and the executor must be left alone.
  [[nodiscard]] bool is_recovering() const { return phase_ == Phase::recovering; }
  // Ends the epoch.
  void give_up(std::optional<int> silent = {}) {
    membership_.request_view_change(view_->epoch, silent);
  }

  // Of the last call. The failure leaves the communicator usable.
  [[nodiscard]] const std::optional<Failure>& failure() const { return failure_; }
  // On any thread.
  [[nodiscard]] Mask active() const;

 private:
  enum class Phase : uint8_t { starting, moving, committing, recovering };

  struct FreeKept {
    void operator()(std::byte* memory) const;
  };

  void keep_input();
  void attempt();
  void clear_lost_blocks() const;
  void start_barrier();
  std::optional<bool> recover();
  void enter(Membership::SharedView view);
  void conclude(const Mask& mask);
  [[nodiscard]] bool is_lost(int rank) const { return (*mask_)[rank] == 0; }

  Member& member_;
  Membership& membership_;
  Links& links_;
  PlanCache& plan_cache_;
  Executor& executor_;

  // Of the epoch.
  Membership::SharedView view_;
  Mask mask_;
  std::vector<int> lost_;

  // Of the call.
  Operation operation_;
  const Operation barrier_{};
  uint64_t signature_ = 0;
  Phase phase_ = Phase::starting;
  bool moved_ = false;
  int vain_epochs_ = 0;
  std::optional<Failure> failure_;

  // Peers on this host read the kept input where it lies.
  std::unique_ptr<std::byte, FreeKept> kept_;
  size_t kept_bytes_ = 0;
  std::vector<Block> kept_blocks_;

  mutable std::mutex mutex_;
  Mask active_;
};

}  // namespace tutti
