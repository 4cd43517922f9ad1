// The lane of a communicator's work on one GPU. Its driver is the proxy. A GPU cannot wake a thread
// without blocking its stream, so the driver polls, and less often the longer nothing has happened.
#pragma once

#include "lib/gpu/launcher.hpp"

namespace tutti::device {

class GpuLane final : public GpuEngine {
 public:
  GpuLane(Communicator& comm, cuda::Gpu& gpu);

  [[nodiscard]] cuda::Gpu& gpu() const { return gpu_; }
  void submit(Work& work, cuda::Stream stream, bool has_handle);

  void await_collectives() override;
  void await_replayed_transfers() override;
  void await_sends_before(const Transfer& send) override;
  [[nodiscard]] Mask active() const override;
  void release() override;

 private:
  // All that `release` frees. The lane itself lasts as long as any handle of the communicator.
  struct Parts {
    Parts(GpuLane& lane, Communicator& comm, cuda::Gpu& gpu);

    const std::shared_ptr<RankMemory> memory;
    Mapper mapper;
    Calls calls;
    Transfers transfers;
    Launcher launcher;
  };

  bool advance(Backoff* backoff) override;
  void check_stall() override { parts_->calls.check_stall(is_draining_); }
  [[nodiscard]] bool awaits_message(LinkId link) const override {
    return parts_->calls.awaits_message(link);
  }
  bool discard(const Failure& cause) override;
  [[nodiscard]] double longest_sleep() const override;

  void wake();
  void await_streams(const std::function<bool()>& have_passed);
  void finish(Work* work, const Failure* failure);
  void set_up(double timeout);
  void add_graph(std::shared_ptr<Graph> graph);
  void forget_destroyed_graphs();

  Communicator& comm_;
  cuda::Gpu& gpu_;
  const std::shared_ptr<Alarm> alarm_;
  const double awake_seconds_;
  double moved_at_ = 0;
  double swept_at_ = 0;
  std::once_flag has_begun_set_up_;
  std::atomic<bool> is_in_call_ = false;

  mutable std::mutex mutex_;  // For the graphs, and for the end of the parts.
  std::vector<std::shared_ptr<Graph>> graphs_;
  std::unique_ptr<Parts> parts_;
};

}  // namespace tutti::device
