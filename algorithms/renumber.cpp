// Lets a plan that was built for some of a communicator's ranks run among all of them.
#include "algorithms/planner.hpp"

namespace tutti {

Plan renumber(Plan plan, Collective collective, std::span<const int> ranks, int size) {
  for (Operand& operand : plan.operand_pool) {
    if (operand.place == Place::peer) operand.peer = ranks[operand.peer];
  }
  if (shares_one_buffer(collective)) return plan;
  for (int& block : plan.block_pool) block = ranks[block];
  std::vector<int> slots(size, -1);
  for (size_t block = 0; block < ranks.size(); ++block) {
    slots[ranks[block]] = plan.scratch_slot[block];
  }
  plan.scratch_slot = std::move(slots);
  return plan;
}

}  // namespace tutti
