// What all the parts of one simulated job share: its dice, its clock, the order in which its ranks
// get turns, and the count of what it has covered.
#pragma once

#include <fmt/core.h>

#include <array>
#include <map>
#include <optional>
#include <queue>
#include <stdexcept>
#include <string>
#include <vector>

#include "tests/support/dice.hpp"

namespace tutti::simulation {

using testing::Dice;

// The code under test did something wrong.
struct Violation : std::runtime_error {
  using runtime_error::runtime_error;
};

inline void require(bool holds, const char* complaint) {
  if (!holds) throw Violation(complaint);
}

// How often each named case was met.
class Coverage {
 public:
  // `name` must be a literal: its address is the key, since links count on every message.
  void meet(const char* name) { ++by_address_[name]; }
  void meet(const std::string& name) { ++by_name_[name]; }

  [[nodiscard]] std::map<std::string, uint64_t> counts() const {
    std::map<std::string, uint64_t> all = by_name_;
    for (const auto& [name, count] : by_address_) all[name] += count;
    return all;
  }

 private:
  std::map<const char*, uint64_t> by_address_;
  std::map<std::string, uint64_t> by_name_;
};

// Each call on a link takes one tick.
using Time = uint64_t;
inline constexpr Time never = UINT64_MAX;

class World {
 public:
  World(uint64_t seed, Coverage& counts) : dice(seed), coverage(counts) {}

  // Gives each rank a pace. Some are so slow that the others run ahead until their links are full.
  void add_ranks(int size) {
    const bool has_laggards = dice.one_in(2);
    for (int rank = 0; rank < size; ++rank) {
      paces_.push_back(has_laggards && dice.one_in(3) ? 20'000 : 1 << dice.below(8));
    }
    booked_.resize(size);
  }

  // The rank gets a turn after `due`. It gets none without a reason, so a lost wake-up is a hang.
  void wake(int rank, Time due) {
    if (booked_[rank] > due) return;
    booked_[rank] = due + paces_[rank] + dice.below(paces_[rank]);
    agenda_.emplace(booked_[rank], rank);
  }

  // Whose turn it is, or nothing if no rank can move any more.
  std::optional<int> next_turn() {
    if (agenda_.empty()) return std::nullopt;
    const auto [time, rank] = agenda_.top();
    agenda_.pop();
    now = std::max(now, time);
    return rank;
  }

  // A number of at most `bits` bits, each length being as likely as the next.
  uint64_t spread(uint64_t bits) { return dice.below(uint64_t{1} << dice.below(bits + 1)); }

  Dice dice;
  Coverage& coverage;
  Time now = 0;

 private:
  using Turn = std::pair<Time, int>;

  std::vector<Time> paces_;
  std::vector<Time> booked_;  // Each rank's latest turn on the agenda.
  std::priority_queue<Turn, std::vector<Turn>, std::greater<>> agenda_;
};

}  // namespace tutti::simulation
