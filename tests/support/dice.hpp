// Seeded choices, for tests that make random programs.
#pragma once

#include <random>

#include "tests/support/trial.hpp"

namespace tutti::testing {

class Dice {
 public:
  explicit Dice(uint64_t seed) : random_(seed) {}
  uint64_t below(uint64_t limit) { return random_() % limit; }
  bool one_in(uint64_t odds) { return below(odds) == 0; }
  template <class Item>
  Item pick(const std::vector<Item>& items) {
    return items[below(items.size())];
  }

 private:
  std::mt19937_64 random_;
};

// With `any_floats`, the inputs may be floats whose sum depends on the order of the additions.
Call random_call(Dice& dice, int size, bool any_floats);
Placement random_placement(Dice& dice);

// The number in the environment variable `name`, or `otherwise` if that is unset. Tests read their
// seeds this way.
uint64_t from_environment(const char* name, uint64_t otherwise);

}  // namespace tutti::testing
