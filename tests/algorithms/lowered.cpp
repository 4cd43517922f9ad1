#include "tests/algorithms/lowered.hpp"

#include <stdexcept>

#include "lib/gpu/lowering.hpp"
#include "transports/cuda_ipc/interpreter.hpp"

namespace tutti::checker {
namespace {

void expect(bool holds, const char* fault) {
  if (!holds) throw std::runtime_error(fault);
}

// As in the kernel, a local operand's place and the index of the own term come from the step.
Run decode_operands(const cuda::ProgramView& program, uint32_t number, bool are_sources,
                    Plan& plan) {
  const cuda::Step& step = program.steps[number];
  const Run run{uint32_t(plan.operand_pool.size()), are_sources ? step.sources : step.destinations};
  const cuda::Place local = are_sources ? step.from : step.to;
  expect(run.first == step.first_operand + (are_sources ? 0 : step.sources), "a gap in operands");
  int local_index = -1;
  for (uint32_t index = 0; index < run.count; ++index) {
    const cuda::Operand& operand = program.operands[run.first + index];
    expect(operand.step == number && operand.is_source == are_sources, "a misplaced operand");
    expect(operand.link < int(program.sizes->links), "no such link");
    if (operand.link < 0) local_index = int(index);
    plan.operand_pool.push_back(operand.link < 0 ? Operand{Place(local), operand.is_partial}
                                                 : Operand{Place::peer, operand.is_partial,
                                                           program.links[operand.link].peer});
  }
  expect((local_index < 0) == (local == cuda::Place::peer), "a local place has no operand");
  expect(!are_sources || local_index == step.own_term, "the own term is another");
  return run;
}

void decode_step(const cuda::ProgramView& program, uint32_t stage, Plan& plan) {
  const auto number = uint32_t(plan.steps.size());
  const cuda::Step& step = program.steps[number];
  const Run blocks{uint32_t(plan.block_pool.size()), step.blocks};
  for (const cuda::Block& block : std::span(program.blocks + step.first_block, step.blocks)) {
    plan.block_pool.push_back(int(block.number));
    if (step.from != cuda::Place::scratch && step.to != cuda::Place::scratch) continue;
    int& slot = plan.scratch_slot.at(block.number);
    expect(slot < 0 || slot == int(block.scratch_slot), "a block has two scratch slots");
    slot = int(block.scratch_slot);
  }
  expect(step.lent == cuda::Place::peer || step.blocks == 1, "a loan has several blocks");
  const Run sources = decode_operands(program, number, true, plan);
  plan.steps.push_back(
      {blocks, sources, decode_operands(program, number, false, plan), int(stage)});
}

}  // namespace

Job lowered(const Job& job) {
  const size_t size = job.plans.size();
  std::vector<cuda::LinkEnd> links(size);
  for (size_t peer = 0; peer < size; ++peer) links[peer].peer = int32_t(peer);

  Job result{job.collective, job.root, job.ordered, {}, job.hosts};
  for (const Plan& original : job.plans) {
    const std::vector<uint64_t> words = device::lower(original, links);
    expect(std::span(words).size_bytes() <= order_room_bytes(size), "an order has too little room");
    const cuda::ProgramView program = cuda::view_of(words.data());
    const cuda::Program& sizes = *program.sizes;
    // The shape and the right to lend reach the kernel through its schedule.
    Plan& plan =
        result.plans.emplace_back(Plan{.shape = original.shape,
                                       .stages = int(sizes.stages),
                                       .scratch_slot = std::vector(original.shape.blocks, -1),
                                       .scratch_slots = int(sizes.scratch_slots),
                                       .scratch_tiles = int(sizes.scratch_copies),
                                       .lends_input_in_place = original.lends_input_in_place});
    std::vector<KernelStep>& steps = result.kernel_steps.emplace_back();
    for (const cuda::Group& group : std::span(program.groups, sizes.groups)) {
      expect(
          group.first_step == plan.steps.size() && group.first_operand == plan.operand_pool.size(),
          "a gap between groups");
      for (uint32_t index = 0; index < group.steps; ++index) {
        steps.push_back({group.steps, Place(program.steps[plan.steps.size()].lent)});
        decode_step(program, group.stage, plan);
      }
      expect(group.first_operand + group.operands == plan.operand_pool.size(),
             "a group's operands are miscounted");
      expect(group.operands <= std::max<size_t>(cuda::shared_ports, 2 * size + 2),
             "a group has too many ports");
    }
    expect(plan.steps.size() == sizes.steps, "a step is in no group");
  }
  return result;
}

}  // namespace tutti::checker
