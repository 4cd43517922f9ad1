// Writes a plan as text.
#include <fmt/format.h>

#include "algorithms/planner.hpp"

namespace tutti {
namespace {

// "blocks 0-3, 6"
std::string describe(std::span<const int> blocks) {
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < blocks.size(); first = ++last) {
    while (last + 1 < blocks.size() && blocks[last + 1] == blocks[last] + 1) ++last;
    runs.push_back(first == last ? std::to_string(blocks[first])
                                 : fmt::format("{}-{}", blocks[first], blocks[last]));
  }
  return fmt::format("{} {}", blocks.size() == 1 ? "block" : "blocks", fmt::join(runs, ", "));
}

// A partial sum is marked with a prime.
std::string describe(std::span<const Operand> operands, std::string_view separator) {
  constexpr std::array places{"input", "output", "scratch"};
  std::vector<std::string> names;
  for (const Operand& operand : operands) {
    names.push_back(operand.place == Place::peer ? fmt::format("rank {}", operand.peer)
                                                 : places[static_cast<size_t>(operand.place)]);
    if (operand.partial) names.back() += '\'';
  }
  return fmt::format("{}", fmt::join(names, separator));
}

}  // namespace

std::string describe(const Plan& plan) {
  const Shape& shape = plan.shape;
  std::string text =
      fmt::format("blocks: {} in all, at most {} in a message, {} in flight and {} in scratch\n",
                  shape.blocks, shape.message_blocks, shape.window_blocks, shape.scratch_blocks);
  if (shape.depth > 1) text += fmt::format("each step runs on {} tiles in a row\n", shape.depth);
  for (const Step& step : plan.steps) {
    text +=
        fmt::format("stage {}, {}: {} -> {}\n", step.stage, describe(plan.blocks(step)),
                    describe(plan.sources(step), " + "), describe(plan.destinations(step), ", "));
  }
  return text;
}

}  // namespace tutti
