// Strikes one process of a chaos run with its faults. It does so from a thread of that process,
// since only so can a fault land within a call that takes microseconds. The same thread measures
// how long the machine's load keeps the process from running.
#pragma once

#include <mutex>
#include <thread>

#include "tests/chaos/journal.hpp"

namespace tutti::testing::chaos {

class Injector {
 public:
  Injector(const Scenario& scenario, SharedState& shared, int process);
  ~Injector() { finish(); }

  // The program is about to make a call of `phase` on `comm`. Returns whether that call is to
  // differ from the peers'.
  bool enter(Phase phase, tutti_comm* comm, bool is_last_step = false);
  // The answer of the interrupt callback.
  bool interrupts();
  // No fault strikes after this.
  void finish();

 private:
  bool is_mine(const Fault& fault) const;
  double slowness() const;
  void watch();
  void strike(size_t index);
  void reset(size_t index);
  void record(size_t index, double time);

  const Scenario& scenario_;
  SharedState& shared_;
  const int process_;
  Journal& journal_;
  std::array<int, 2> entries_{};  // For each fault, how often its phase has been entered.
  bool has_delayed_ = false;
  std::mutex mutex_;
  tutti_comm* comm_ = nullptr;  // The one to abort. The mutex keeps it from being destroyed.
  std::atomic<bool> finished_{false};
  std::thread thread_;
};

}  // namespace tutti::testing::chaos
