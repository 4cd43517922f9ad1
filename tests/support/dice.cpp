// Random calls are mostly small, and now and then span many tiles.
#include "tests/support/dice.hpp"

#include <cstdlib>

namespace tutti::testing {

Call random_call(Dice& dice, int size, bool any_floats) {
  Call call{.operation = dice.pick(all_operations), .dtype = dice.pick(all_dtypes)};
  do call.op = dice.pick(all_ops);
  while (!has_meaning(call.dtype, call.op));
  constexpr size_t mebi = 1 << 20;
  const size_t most_bytes =
      dice.one_in(16) ? (sanitized ? 2 : 16) * mebi / size : 1 << dice.below(18);
  call.count = dice.below(most_bytes / element_size(call.dtype) + 2);
  call.root = static_cast<int>(dice.below(size));
  call.seed = dice.below(1'000'000);
  call.rounding = any_floats && !dice.one_in(4);
  call.factors = reduces(call.operation) && is_floating(call.dtype) && !call.rounding &&
                 (call.op == TUTTI_SUM || call.op == TUTTI_AVG) && dice.one_in(2);
  return call;
}

Placement random_placement(Dice& dice) {
  const std::vector memories{Memory::heap, Memory::heap, Memory::mapped, Memory::fenced};
  return {dice.one_in(3), dice.pick(memories), dice.pick(memories),
          dice.one_in(3) ? dice.below(64) : 0};
}

uint64_t from_environment(const char* name, uint64_t otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoull(text) : otherwise;
}

}  // namespace tutti::testing
