// One rank of a group: its place in the failure plane, its two lanes, and their work.
#pragma once

#include "lib/communicator/gpu_engine.hpp"
#include "lib/engine/collective_lane.hpp"
#include "lib/engine/p2p/p2p_lane.hpp"
#include "lib/os/callback.hpp"

namespace tutti {

class Communicator {
 public:
  // The member must be open at the service, with its lifelines tied. The result lives until
  // `destroy`, and after that for as long as one of its works does.
  static Communicator* create(const std::shared_ptr<Service>& service,
                              const std::shared_ptr<Member>& member);
  // Likewise, for this process's rank of a job, once it has met the others.
  static Communicator* join(const Config* config);
  Communicator(std::shared_ptr<Service> service, std::shared_ptr<Member> member,
               const Cluster& cluster);
  // Throws a failure that has not been reported yet, but only once all is freed.
  void destroy();

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] double timeout() const { return timeout_; }
  [[nodiscard]] Member& member() const { return *member_; }
  [[nodiscard]] const std::shared_ptr<Service>& service() const { return service_; }
  // A forked child has none of the threads and connections, and its locks may be held for ever.
  [[nodiscard]] bool is_inherited() const {
    return generation_ != fork_generation.load(std::memory_order_relaxed);
  }
  void refuse_if_inherited() const;

  // Throws the failure that the communicator has met.
  void check();
  // Returns that failure, which destroy then does not.
  Failure report_failure();
  void abort(std::string_view reason);

  // The ranks that took part in the work, or if that has no collective, in the last one.
  void write_active(const Work* work, int32_t* mask) const;

  // These block.
  // A collective that admits replacements, and returns their ranks.
  std::vector<int> admit_replacements();
  void run(const Operation& operation) {
    using enum CollectiveLane::Result;
    refuse_in_callback();
    const auto result =
        is_inherited() || member_->failed() ? not_begun : collectives_.run(operation);
    if (result == failed) throw report_failure();
    if (result == not_begun) run_in_turn(operation);
  }
  void run(WorkHandle work);

  WorkHandle new_work();
  // The work then advances by itself.
  void post(Work& work);
  // Return whether the work is done, and throw its failure if so.
  bool test(Work& work);
  bool wait(Work& work, double deadline);
  void on_done(Work& work, tutti_callback callback, void* context);

  // Made when it is first asked for.
  GpuEngine& gpu_engine(const std::function<std::unique_ptr<GpuEngine>()>& make);
  // Throws what a new call gets if the communicator has failed.
  void admit();

 private:
  void run_in_turn(const Operation& operation);
  void enqueue(Work& work);
  bool outcome(Work& work);
  // Calls `visit` with each lane in which the work has unfinished parts.
  void for_lanes_of(const Work& work, const auto& visit);

  const int rank_;
  const int size_;
  const double timeout_;
  const int generation_ = fork_generation;
  const std::shared_ptr<Service> service_;
  const std::shared_ptr<Member> member_;
  CollectiveLane collectives_;
  P2pLane p2p_;
  WorkPool pool_;
  std::mutex gpu_engine_mutex_;
  std::unique_ptr<GpuEngine> gpu_engine_;
  std::atomic<bool> has_gpu_engine_ = false;
  std::atomic<bool> has_admitted_ = false;
  std::atomic<bool> failure_reported_ = false;
  std::shared_ptr<Communicator> self_;
};

}  // namespace tutti
