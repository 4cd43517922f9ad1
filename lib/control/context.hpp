// What all parts of the library know about one rank of one communicator. It is plain data: the
// failure state, the endpoint and the lanes are built on it.
#pragma once

#include <list>

#include "lib/control/service.hpp"

namespace tutti {

class Context {
 public:
  // The service must outlive every use of the context but its destruction.
  Context(Service& its_service, Roster roster, Settings its_settings);

  // The reference stays valid, but a later call may give a roster with the cards of replacements.
  [[nodiscard]] const Roster& roster() const { return *roster_; }
  // The roster that this rank began with. All ranks but replacements have the same.
  [[nodiscard]] const Roster& first_roster() const { return *first_roster_; }
  // Only on the service thread.
  void replace_roster(Roster next) { roster_ = &rosters_.emplace_back(std::move(next)); }
  // The planner's input when only `ranks` take part.
  [[nodiscard]] Cluster cluster_of(std::span<const int> ranks) const;
  [[nodiscard]] Deadline deadline() const {
    return Deadline(settings.timeout, settings.interrupt, settings.verbosity);
  }

  // Wakes whoever drives that lane. Links to other threads of this process hold it too.
  [[nodiscard]] const std::shared_ptr<const Doorbell>& doorbell(Traffic traffic) const;
  void wake_lanes() const;
  History& history_of(Traffic traffic) { return traffic == Traffic::gpu ? gpu_history : history; }
  [[nodiscard]] GpuCalls gpu_calls() const;
  void update_gpu_calls(const std::function<void(GpuCalls&)>& update);

  Service& service;
  const int rank;
  const int size;
  const Settings settings;
  History history{Traffic::collective};
  History gpu_history{Traffic::gpu};
  WaitList waits{history, gpu_history};
  Notifier notifier;  // For threads that wait for a failure or for a reply.
  // All ranks count a communicator's splits and shrinks alike, replacements too.
  std::atomic<uint32_t> splits = 0;
  std::atomic<uint32_t> shrinks = 0;

 private:
  std::list<Roster> rosters_;
  std::atomic<const Roster*> roster_;
  const Roster* first_roster_;
  mutable std::mutex mutex_;
  mutable std::array<std::shared_ptr<const Doorbell>, 3> doorbells_;
  GpuCalls gpu_calls_;
};

}  // namespace tutti
