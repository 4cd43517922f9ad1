// Injects the faults of one process of a chaos run. A thread of that process does so, since nothing
// else can hit a call that takes microseconds. The same thread measures how long the machine's load
// keeps the process from running.
#pragma once

#include <mutex>
#include <thread>

#include "tests/chaos/journal.hpp"

namespace tutti::testing::chaos {

class Injector {
 public:
  Injector(const Scenario& scenario, SharedState& shared, int process);
  ~Injector() { finish(); }

  // Announces a call of `phase` on `comm`. Returns true if the caller must make that call differ
  // from its peers' calls.
  bool enter(Phase phase, tutti_comm* comm, bool is_last_step = false);
  // The value that the interrupt callback returns.
  bool interrupts();
  // No fault is injected after this call.
  void finish();

 private:
  bool is_mine(const Fault& fault) const;
  double slowness() const;
  void watch();
  void inject(size_t index);
  void reset(size_t index);
  void record(size_t index, double time);

  const Scenario& scenario_;
  SharedState& shared_;
  const int process_;
  Journal& journal_;
  std::array<int, 2> entries_{};  // For each fault, how often its phase has been entered.
  bool has_slept_ = false;
  std::mutex mutex_;
  tutti_comm* comm_ = nullptr;  // The communicator to abort. mutex_ keeps it from being destroyed.
  std::atomic<bool> finished_{false};
  std::thread thread_;
};

}  // namespace tutti::testing::chaos
