// Finds the fastest method for one kind of call, by timing the program's own calls. Now and then a
// *trial* compares the best method so far with one that differs from it in one respect:
//
//     best, best, other, other, other       the first of the other's calls only warms up
//
// The search is a pure function of the times that it is given, in integers, so ranks that get the
// same times make the same choices.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "lib/host/method.hpp"

namespace tutti {

// In nanoseconds. A method may slow the program down after the call: a peer that has read lent
// input holds its cache lines, and streamed output is in no cache. So the time until the next call
// counts too, as far as the method can be its cause.
struct CallTimes {
  int64_t call = 0;
  int64_t until_next = 0;  // From the call's start to that of the next of its kind.
};

class MethodSearch {
 public:
  static constexpr size_t max_changes = 7;

  MethodSearch() = default;
  // A change names an algorithm to use, or a flag to invert. They are tried in this order.
  // `is_short` says that the calls are so short that timing them has a cost of its own.
  MethodSearch(Method first, std::span<const Method> changes, bool is_short);

  // Returns whether the call is part of a trial. Any other runs with `best`.
  bool count_call() {
    if (calls_to_trial_ > 0) --calls_to_trial_;
    return change_count_ > 0 && calls_to_trial_ == 0;
  }
  [[nodiscard]] const Method& best() const { return best_; }

  // The method for a call in a trial, given the times of the trial's previous call.
  Method next(CallTimes times);

 private:
  static constexpr int64_t first_gap = 8;

  [[nodiscard]] Method other() const;
  void end_trial(bool other_is_faster);
  void pick_next_change();

  Method best_;
  std::array<Method, max_changes> changes_{};
  size_t change_count_ = 0;
  size_t change_ = 0;
  bool is_short_ = false;
  int64_t calls_to_trial_ = first_gap;
  int64_t patience_ = 1;  // Doubles whenever all the changes have been tried in vain.

  // These belong to the trial.
  int calls_ = 0;  // How many of its five have begun.
  bool has_won_once_ = false;
  int64_t call_time_ = 0;  // Of its first call, which sets the scale.
  int64_t best_time_ = 0;
  int64_t other_time_ = 0;
  int64_t lost_time_ = 0;
};

}  // namespace tutti
