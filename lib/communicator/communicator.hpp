// What a tutti_comm is: one rank's control plane, its lanes, and their work.
#pragma once

#include "lib/communicator/gpu_engine.hpp"
#include "lib/engine/collective_lane.hpp"
#include "lib/engine/p2p/p2p_lane.hpp"
#include "lib/host/helpers.hpp"
#include "lib/os/callback.hpp"

namespace tutti {

class Communicator {
 public:
  // The control plane must have connected its lifelines. The result lives until `destroy`, and
  // after that for as long as one of its works does.
  static Communicator* create(std::shared_ptr<Service> service,
                              std::shared_ptr<ControlPlane> control);
  // Runs the bootstrap, and creates this process's rank of the job.
  static Communicator* join(const Config* config);
  Communicator(std::shared_ptr<Service> service, std::shared_ptr<ControlPlane> control);
  // Throws a failure that has not been reported yet, but only once all is freed.
  void destroy();

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] double timeout() const { return timeout_; }
  [[nodiscard]] ControlPlane& control() const { return *control_; }
  [[nodiscard]] const std::shared_ptr<Service>& service() const { return service_; }
  // A forked child has none of the threads and connections, and its locks may be held for ever.
  [[nodiscard]] bool is_inherited() const {
    return generation_ != fork_generation.load(std::memory_order_relaxed);
  }
  void refuse_if_inherited() const;

  // Throws the failure that the communicator has met.
  void check();
  // Returns that failure, and notes that destroy need not.
  Failure report_failure();
  void abort(std::string_view reason);

  // The ranks that took part in the work, or if that has no collective, in the last one.
  void write_active(const Work* work, int32_t* mask) const;
  // The same for the last collective on host memory, or null if all took part.
  [[nodiscard]] Mask active_on_host() const { return collectives_.active(); }

  // These three block. The first is a collective, and returns the ranks that it has admitted.
  std::vector<int> admit_replacements();
  void run(const Operation& operation) {
    using enum CollectiveLane::Result;
    refuse_in_callback();
    const auto result =
        is_inherited() || control_->failure.is_set() ? not_begun : collectives_.run(operation);
    if (result == failed) throw report_failure();
    if (result == not_begun) run_as_work(operation);
  }
  void run(WorkHandle work);

  WorkHandle new_work();
  // The work then advances with no further call.
  void post(Work& work);
  // These two return whether the work is done, and throw its failure if so.
  bool test(Work& work);
  bool wait(Work& work, double deadline);
  void on_done(Work& work, tutti_callback callback, void* context);

  // Counts the successful calls of shrink_to with each list of ranks, by the list's digest.
  std::atomic<uint32_t>& shrinks_to(uint64_t digest);

  // The engine is made when it is first asked for.
  GpuEngine& gpu_engine(const std::function<std::unique_ptr<GpuEngine>()>& make);
  // For collectives on CUDA memory. See lib/engine/signature.hpp.
  void count_gpu_calls(size_t count, bool are_captured);
  [[nodiscard]] uint64_t gpu_calls() const { return gpu_calls_.load(std::memory_order_relaxed); }
  // Comes before a caller's work on host memory is run or posted.
  void await_gpu_sends_before(const Work& work) {
    if (gpu_ == nullptr || is_inherited()) return;
    for (const Transfer& transfer : work.transfers()) {
      if (transfer.kind == Transfer::Kind::send) gpu_.load()->await_sends_before(transfer);
    }
  }
  // For a DeviceEnd whose answer has changed.
  void wake_transfers() { p2p_.wake_progress_thread(); }
  // Throws what a new call gets if the communicator has failed.
  void refuse_if_failed();

 private:
  std::unique_ptr<Executor> make_executor(PeerLinks& links, const std::vector<int>& ranks);
  void run_as_work(const Operation& operation);
  void enqueue(Work& work);
  bool finish_if_done(Work& work);
  // Calls `visit` with each lane in which the work has unfinished parts.
  void for_lanes_of(const Work& work, const auto& visit);

  const int rank_;
  const int size_;
  const double timeout_;
  const int generation_ = fork_generation;
  const std::shared_ptr<Service> service_;
  const std::shared_ptr<ControlPlane> control_;
  Helpers helpers_;
  CollectiveLane collectives_;
  P2pLane p2p_;
  WorkPool pool_;
  std::mutex mutex_;  // For the next two.
  std::map<uint64_t, std::atomic<uint32_t>> shrinks_to_;
  std::unique_ptr<GpuEngine> gpu_engine_;
  std::atomic<GpuEngine*> gpu_ = nullptr;  // The engine, for those that hold no mutex.
  std::atomic<uint64_t> gpu_calls_ = 0;
  std::atomic<bool> has_admitted_ = false;
  std::atomic<bool> failure_reported_ = false;
  std::shared_ptr<Communicator> self_;
};

// Makes a communicator of the ranks that are left, whether or not the parent has failed.
Communicator* shrink(Communicator& parent, const Config* config);
// The same for `ranks`, which alone call it.
Communicator* shrink_to(Communicator& parent, std::span<const int> ranks, const Config* config);

}  // namespace tutti
