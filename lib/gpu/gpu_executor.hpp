// The executor for CUDA memory. A kernel runs the plan, so this only sets the links up, is their
// proxy, and follows the kernel. It must be advanced while any kernel runs. Only a served launch
// needs `start`, which gives that launch its program.
#pragma once

#include "lib/gpu/kernel_watch.hpp"
#include "lib/gpu/programs.hpp"
#include "lib/gpu/set_up.hpp"

namespace tutti::device {

class GpuExecutor final : public Executor {
 public:
  // Gets the programs once set-up is done.
  using Publish = std::function<void(std::shared_ptr<Programs>)>;

  GpuExecutor(RankParts parts, PeerLinks& links, const std::vector<int>& ranks, Publish publish);

  void start(const Operation& operation, uint64_t signature) override;
  // With no call started, returns whether set-up is done.
  bool advance(Backoff* backoff) override;
  [[nodiscard]] LinkId awaited_link() const override;
  [[nodiscard]] bool awaits_message(LinkId link) const override {
    return link == proxy_link(link.peer) ? watch_.has_value()
                                         : uses_host() && host_.awaits_message(link);
  }
  std::optional<LinkId> find_lost_link() override;
  bool confirms_wait() override { return uses_host() || !watch_ || watch_->confirms_wait(); }

 private:
  enum class Phase : uint8_t { idle, started, ordered, in_barrier };

  [[nodiscard]] bool uses_host() const {
    return set_up_ ? set_up_->uses_host() : phase_ == Phase::in_barrier;
  }
  bool finish_set_up();
  void begin();

  const RankParts parts_;
  PeerLinks& links_;
  const Publish publish_;
  HostExecutor host_;
  std::optional<SetUp> set_up_;  // Until it is done.
  std::shared_ptr<Programs> programs_;
  std::optional<KernelWatch> watch_;

  Phase phase_ = Phase::idle;
  const Operation* operation_ = nullptr;
  uint64_t signature_ = 0;
};

}  // namespace tutti::device
