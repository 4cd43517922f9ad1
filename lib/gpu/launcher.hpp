// Puts a communicator's work on the callers' streams, or in their graphs. It never waits for a
// peer.
#pragma once

#include "lib/gpu/calls.hpp"
#include "lib/gpu/transfers.hpp"

namespace tutti::device {

class Launcher {
 public:
  struct Hooks {
    std::function<void()> add_part;
    std::function<void()> wake;
    std::function<void(std::shared_ptr<Graph>)> add_graph;
  };

  Launcher(Communicator& comm, std::shared_ptr<RankMemory> memory, std::shared_ptr<Alarm> alarm,
           Calls& calls, Transfers& transfers, Hooks hooks);

  // Starts the work, and sees to it that each of its parts ends. Any thread may call.
  void launch(Work& work, cuda::Stream stream, const cuda::StreamInfo& info, bool has_handle);
  [[nodiscard]] bool have_replayed_transfers_passed();

 private:
  struct OpenCapture {
    std::shared_ptr<Graph> graph;
    std::unique_ptr<cuda::Capture> capture;
    bool wakes_proxy = false;
  };

  // One call of `launch`.
  struct Submission {
    Work& work;
    cuda::Stream stream;
    const cuda::StreamInfo& info;
    bool has_handle;
    OpenCapture* capture = nullptr;
    size_t handed_over = 0;         // The parts that the lane is to end.
    std::function<void()> abandon;  // Tells the lane that its last part was never launched.
  };

  OpenCapture& capture_for(const Submission& submission);
  void wake_proxy(const Submission& submission) const;
  cuda::Event& transfers_event_of(const std::shared_ptr<Graph>& graph);
  void launch_transfers(Submission& submission, std::optional<Transfer::Kind> only);
  void launch_collective(Submission& submission, const Operation& operation);
  void keep_input(cuda::Stream stream, cuda::Arguments& arguments);
  Address pinned_copy_of(std::span<const std::byte> program);
  void order_after_previous(const Submission& submission);

  Communicator& comm_;
  const std::shared_ptr<RankMemory> memory_;
  cuda::Gpu& gpu_;
  const std::shared_ptr<Alarm> alarm_;
  Calls& calls_;
  Transfers& transfers_;
  const Hooks hooks_;

  // It gives the collectives one order. Posting a receive may run callbacks, which may launch.
  std::recursive_mutex mutex_;
  uint64_t tickets_ = 0;
  uint32_t requests_ = 0;
  std::optional<uint64_t> last_stream_;
  bool has_captured_ = false;
  std::map<uint64_t, OpenCapture> captures_;  // By StreamInfo::capture.
  std::vector<cuda::UnevenBlock> blocks_;
  Address kept_ = 0;  // For survive=1.
  size_t kept_bytes_ = 0;
  std::map<const std::byte*, Address> pinned_programs_;
};

}  // namespace tutti::device
