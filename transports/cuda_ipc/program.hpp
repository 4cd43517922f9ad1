// A rank's plan in the form in which the kernel reads it. lib/gpu/lowering.hpp makes it, and
// algorithms/plan.hpp says what the steps mean. In memory a Program is followed by its five arrays,
// in the order of their counts.
#pragma once

#include "transports/cuda_ipc/arithmetic.hpp"
#include "transports/cuda_ipc/link.hpp"

namespace tutti::cuda {

enum class Place : uint8_t { input, output, scratch, peer };

// Consecutive steps of one stage that wait together, and then run at once. Steps are grouped only
// if they all just send or all just receive, each to or from another peer.
struct Group {
  uint32_t first_step;
  uint32_t steps;
  uint32_t first_operand;
  uint32_t operands;
  uint32_t stage;
};

struct Step {
  uint32_t first_block;
  uint32_t blocks;
  uint32_t first_operand;  // The destinations follow the sources.
  uint16_t sources;
  uint16_t destinations;
  int16_t own_term;  // The local source's index, or -1.
  // The local source, the local destination, and the buffer in which the step's peers may read its
  // result. Each is Place::peer where there is none.
  Place from;
  Place to;
  Place lent;
};

struct Operand {
  uint32_t step;
  int16_t link;  // -1 for a local operand.
  bool is_source;
  bool is_partial;
};

struct Block {
  uint32_t number;
  uint32_t scratch_slot;
};

struct alignas(8) Program {
  uint32_t links = 0;
  uint32_t groups = 0;
  uint32_t steps = 0;
  uint32_t operands = 0;
  uint32_t blocks = 0;
  uint32_t stages = 1;
  uint32_t scratch_slots = 0;
  uint32_t scratch_copies = 1;
};

struct ProgramView {
  const Program* sizes;
  const LinkEnd* links;
  const Group* groups;
  const Step* steps;
  const Operand* operands;
  const Block* blocks;
};

TUTTI_INLINE ProgramView view_of(const void* program) {
  ProgramView view{static_cast<const Program*>(program)};
  view.links = reinterpret_cast<const LinkEnd*>(view.sizes + 1);
  view.groups = reinterpret_cast<const Group*>(view.links + view.sizes->links);
  view.steps = reinterpret_cast<const Step*>(view.groups + view.sizes->groups);
  view.operands = reinterpret_cast<const Operand*>(view.steps + view.sizes->steps);
  view.blocks = reinterpret_cast<const Block*>(view.operands + view.sizes->operands);
  return view;
}

}  // namespace tutti::cuda
