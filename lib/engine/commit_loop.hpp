// The executor of a communicator that survives. It runs each call on an inner executor, with the
// input kept, and then commits the call with a barrier. If the epoch ends first, the next view says
// what to do: if some rank had passed the barrier, all ranks hold the result; if none had, all
// ranks repeat the call.
#pragma once

#include "lib/engine/links.hpp"
#include "lib/membership/control_plane.hpp"

namespace tutti {

// The call behind tutti_comm_admit. Its one byte tells the caller whether there were candidates.
inline constexpr Call admission_call{
    .collective = Collective::allreduce, .op = TUTTI_MAX, .count = 1, .detail = ~uint64_t{0}};
inline constexpr std::string_view admission_label = "admit";

class CommitLoop final : public Executor {
 public:
  // Each epoch gets new links and a new inner executor. On a GPU, the caller keeps the input, and
  // the kernel clears the blocks of lost ranks.
  CommitLoop(ControlPlane& control, Traffic traffic, Links& links, ExecutorFactory make_inner);

  void start(const Operation& operation, uint64_t signature) override;
  bool advance(Backoff* backoff) override;
  [[nodiscard]] LinkId awaited_link() const override {
    return phase_ == Phase::recovering ? LinkId() : inner_->awaited_link();
  }
  [[nodiscard]] bool awaits_message(LinkId link) const override {
    return inner_->awaits_message(link);
  }
  std::optional<LinkId> find_lost_link() override;
  bool confirms_wait() override { return inner_->confirms_wait(); }
  bool survive_loss(int peer, bool is_silent) override;
  [[nodiscard]] std::vector<int> agreeing_ranks() const override {
    return membership_.is_frozen(traffic_) ? membership_.view()->ranks() : std::vector<int>();
  }
  [[nodiscard]] Mask active() const override;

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
  void set_active(const Mask& mask);

  Context& context_;
  const Traffic traffic_;
  History& history_;
  Membership& membership_;
  Links& links_;
  const ExecutorFactory make_inner_;

  // These belong to the epoch.
  Membership::SharedView view_;
  std::unique_ptr<Executor> inner_;
  Mask mask_;

  // These belong to the call.
  Operation operation_;
  const Operation barrier_{};
  uint64_t signature_ = 0;
  Phase phase_ = Phase::starting;
  int epochs_without_loss_ = 0;

  // The copy of the input lies in the heap, so peers on this host can read it in place.
  std::unique_ptr<std::byte, FreeKept> kept_;
  size_t kept_bytes_ = 0;
  std::vector<Block> kept_blocks_;

  mutable std::mutex mutex_;
  Mask active_;
};

}  // namespace tutti
