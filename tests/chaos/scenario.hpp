// What a seed decides about a chaos run: the job, its faults, and the outline of its program.
#pragma once

#include <array>

#include "tests/support/dice.hpp"

namespace tutti::testing::chaos {

inline constexpr int max_ranks = 6;

// The kind of call that a rank is in. `rejoin` is a replacement's init.
enum class Phase : uint8_t {
  init,
  collective,
  message,
  split,
  shrink,
  admit,
  rejoin,
  destroy,
  none
};
inline constexpr std::array phase_names{"init",  "collective", "message", "split",  "shrink",
                                        "admit", "rejoin",     "destroy", "between"};

enum class FaultKind : uint8_t {
  kill,
  stop,       // SIGSTOP, for about `silence` or longer
  cut,        // the victim's host loses all packets, for about `silence` or longer
  reset,      // one TCP connection of the victim, or all
  abort,      // tutti_comm_abort from another thread
  mismatch,   // the victim's collective differs from its peers'
  interrupt,  // the victim's interrupt callback ends a wait
  // No call may fail because of these three.
  pause,   // a stop that is much shorter than `silence`
  outage,  // a cut that is much shorter than `silence`
  late,    // the victim computes for longer than `silence`
};
inline constexpr std::array fault_names{"kill",     "stop",      "cut",   "reset",  "abort",
                                        "mismatch", "interrupt", "pause", "outage", "late"};

inline const char* name_of(Phase phase) { return phase_names.at(static_cast<size_t>(phase)); }
inline const char* name_of(FaultKind kind) { return fault_names.at(static_cast<size_t>(kind)); }

// When a stopped rank is resumed, or a cut link is restored.
enum class Until : uint8_t { duration, others_go_on, others_end };

struct Fault {
  static constexpr int last_step = -1;

  FaultKind kind = FaultKind::kill;
  int victim = 0;  // A rank's first process; in the phase `rejoin`, the first replacement.
  // The fault is injected `delay` seconds after the victim enters `phase` for the `occurrence`th
  // time. Load stretches the delay. A second fault counts only the calls after the first fault. If
  // its phase is `none`, its delay starts at the first fault.
  Phase phase = Phase::none;
  int occurrence = 0;
  double delay = 0;
  Until until = Until::duration;
  double duration = 0;
};

struct Scenario {
  // All the times that tutti is given, and those of the faults, are multiplied by `slowdown`.
  explicit Scenario(uint64_t its_seed, double slowdown = 1);

  bool has(FaultKind kind) const;
  // Whether a fault hits init. An init that a rank has left or never reached can end only by its
  // timeout, so such a run has a short one.
  bool breaks_init() const;
  // Whether a fault can fail a message at one end and leave the other end waiting. Messages then
  // have a short timeout.
  bool breaks_messages() const;
  // The rank that comes late to the last messages or collective, or -1.
  int late_rank() const;
  double timeout() const { return 20 * silence; }
  Settings settings(int rank) const;
  std::string describe() const;

  uint64_t seed;
  double silence;
  int size;
  int hosts = 0;  // Network namespaces, or 0 for loopback. Rank r starts on host r modulo `hosts`.
  bool survives;
  bool has_channels;
  int gpus = 0;  // If not 0, buffers are CUDA memory, and process p uses GPU p modulo `gpus`.
  bool replaces = false;  // A lost rank is started again: to rejoin, or to retry a failed init.
  std::vector<Fault> faults;

  // The program of the first communicator. A step of -1 never comes.
  int steps;
  int split_step = -1;
  int shrink_step = -1;  // The ranks use the shrunk communicator, and then return to the old one.
  bool ends_in_shrink;

 private:
  Fault draw_fault(Dice& dice, FaultKind kind, Phase phase) const;
  void draw_first_fault(Dice& dice);
  void draw_second_fault(Dice& dice);
  void draw_gpus();

  Settings settings_;
  bool rank_1_lacks_shm_ = false;
};

// A seed for one purpose, such as a communicator's child or one of its steps.
uint64_t derive(uint64_t seed, uint64_t purpose);

}  // namespace tutti::testing::chaos
