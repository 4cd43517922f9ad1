#include "lib/host/method_search.hpp"

#include <algorithm>
#include <utility>

namespace tutti {
namespace {

// After a trial, the best method runs for this many times what the trial has cost.
constexpr int64_t payback = 50;
// The most time after a call that its method can have cost, as a multiple of the call's.
constexpr int64_t max_aftermath = 4;
constexpr int64_t max_gap = 2048;
constexpr int64_t max_patience = 64;

}  // namespace

MethodSearch::MethodSearch(Method first, std::span<const Method> changes, bool is_short)
    : best_(first), change_count_(changes.size()), is_short_(is_short) {
  std::ranges::copy(changes, changes_.begin());
  if (change_count_ > 0 && other() == best_) pick_next_change();
}

Method MethodSearch::other() const {
  const Method& change = changes_[change_];
  return {change.algorithm != nullptr ? change.algorithm : best_.algorithm,
          best_.flips_streaming != change.flips_streaming, best_.single_copy != change.single_copy,
          best_.single_channel != change.single_channel};
}

// Other load only adds time, so each method counts with the shorter of its two timed calls.
Method MethodSearch::next(CallTimes times) {
  const auto bounded = [](int64_t time) { return std::clamp<int64_t>(time, 1, int64_t{1} << 48); };
  const int done = calls_++;  // The times are those of the trial's call with this number, from 1.
  if (done <= 1) call_time_ = bounded(times.call);
  const int64_t time =
      std::min(bounded(times.until_next), bounded(times.call) + max_aftermath * call_time_);
  if (done <= 2) {
    best_time_ = done == 2 ? std::min(best_time_, time) : time;
    return done == 2 ? other() : best_;
  }
  lost_time_ += std::max<int64_t>(0, time - best_time_);
  other_time_ = done == 5 ? std::min(other_time_, time) : time;
  const bool is_hopeless = done == 4 && time > best_time_ + call_time_ / 2;
  if (done < 5 && !is_hopeless) return other();
  end_trial(other_time_ < best_time_ - call_time_ / 20);
  return best_;
}

// A method has to win twice in a row, since one win may be luck.
void MethodSearch::end_trial(bool other_is_faster) {
  if (other_is_faster && !std::exchange(has_won_once_, true)) {
    calls_ = 1;
    return;
  }
  if (other_is_faster) {
    best_ = other();
    patience_ = 1;
  }
  const int64_t lost = std::exchange(lost_time_, 0) + (is_short_ ? call_time_ / 2 : 0);
  calls_to_trial_ = patience_ * std::clamp(payback * lost / call_time_, first_gap, max_gap);
  calls_ = 0;
  has_won_once_ = false;
  pick_next_change();
}

// The changes name no algorithm, or at least two, so one of them always differs from the best.
void MethodSearch::pick_next_change() {
  do {
    change_ = (change_ + 1) % change_count_;
    if (change_ == 0) patience_ = std::min(2 * patience_, max_patience);
  } while (other() == best_);
}

}  // namespace tutti
