// Records an algorithm's steps, and derives the rest of the plan from them.
#include "algorithms/builder.hpp"

#include <algorithm>
#include <optional>
#include <utility>

#include "lib/os/invariant.hpp"

namespace tutti::algorithms {
namespace {

template <class T>
Run add_to(std::vector<T>& pool, std::span<const T> entries) {
  const Run run{static_cast<uint32_t>(pool.size()), static_cast<uint32_t>(entries.size())};
  pool.insert(pool.end(), entries.begin(), entries.end());
  return run;
}

bool names_scratch(std::span<const Operand> operands) {
  return std::ranges::find(operands, Place::scratch, &Operand::place) != operands.end();
}

}  // namespace

Builder::Builder(Collective collective, const Shape& shape, int size, int rank, int root)
    : collective_(collective),
      size_(size),
      rank_(rank),
      root_(root),
      values_(shape.blocks, {.terms = reduces(collective) ? 1 : size}),
      plan_{shape} {}

void Builder::reserve(size_t steps) {
  plan_.steps.reserve(steps);
  plan_.block_pool.reserve(steps);
  plan_.operand_pool.reserve(4 * steps);
}

void Builder::send(Blocks blocks, int peer) {
  if (blocks.empty()) return;
  const Operand source = locate(blocks);
  const Operand destination{Place::peer, source.partial, peer};
  for (int block : blocks) values_[block].input_sent |= source.place == Place::input;

  if (!plan_.steps.empty() && plan_.steps.back().stage == stage_ &&
      std::ranges::equal(plan_.blocks(plan_.steps.back()), blocks)) {
    plan_.operand_pool.push_back(destination);
    ++plan_.steps.back().destinations.count;
  } else {
    move(blocks, source, destination);
  }
}

void Builder::receive(Blocks blocks, int peer) {
  const Operand source = operand(Place::peer, size_, peer);
  if (!blocks.empty()) store(blocks, {&source, 1}, size_);
}

void Builder::reduce(Blocks blocks, const std::vector<Addend>& addends) {
  if (blocks.empty() || addends.size() == 1) return;
  sources_.clear();
  int terms = 0;
  for (const Addend& addend : addends) {
    const bool local = addend.rank == rank_;
    sources_.push_back(local ? locate(blocks) : operand(Place::peer, addend.terms, addend.rank));
    terms += local ? values_[blocks.front()].terms : addend.terms;
  }
  for (int block : blocks) values_[block].input_added = true;
  store(blocks, sources_, terms);
}

void Builder::keep(Blocks blocks) {
  if (collective_ == Collective::barrier) return;
  for (const int& block : blocks) {
    if (!belongs_in_output(block) || values_[block].place == Place::output) continue;
    move({&block, 1}, {values_[block].place}, {Place::output});
  }
}

void Builder::move(Blocks blocks, Operand source, Operand destination) {
  if (blocks.empty()) return;
  append(blocks, {&source, 1}, destination);
  if (destination.place != Place::output) return;
  for (int block : blocks) values_[block].place = Place::output;
}

void Builder::interleave_stages() {
  auto next = plan_.steps.begin();
  auto late = std::ranges::find(plan_.steps, stage_, &Step::stage);
  for (const Step& early : std::vector(next, late)) {
    *next++ = early;
    if (late != plan_.steps.end()) *next++ = *late++;
  }
}

Plan Builder::finish() && {
  for (int block = 0; block < plan_.shape.blocks; ++block) keep({&block, 1});
  // An input that is sent and not also added here cannot be overwritten before the peer reads it.
  plan_.lends_input_in_place =
      collective_ != Collective::alltoall && std::ranges::none_of(values_, [](const Value& value) {
        return value.input_sent && value.input_added;
      });
  invariant(plan_.shape.has_partials || std::ranges::none_of(plan_.operand_pool, &Operand::partial),
            "a plan has partial sums only if its shape says so");
  drop_unread_scratch();
  assign_scratch();
  count_stages();
  return std::move(plan_);
}

bool Builder::belongs_in_output(int block) const {
  switch (collective_) {
    case Collective::reduce:
    case Collective::gather:
      return rank_ == root_;
    case Collective::reduce_scatter:
    case Collective::scatter:
      return block == rank_;
    default:
      return true;
  }
}

Operand Builder::operand(Place place, int terms, int peer) const {
  return {place, 1 < terms && terms < size_, peer};
}

// A message is read from one place, so this rank's own block joins those that it has collected.
Operand Builder::locate(Blocks blocks) {
  Place place = Place::input;
  for (int block : blocks) place = std::max(place, values_[block].place);
  for (const int& block : blocks) {
    if (values_[block].place == place) continue;
    move({&block, 1}, {values_[block].place}, {place});
    values_[block].place = place;
  }
  return operand(place, values_[blocks.front()].terms);
}

void Builder::store(Blocks blocks, std::span<const Operand> sources, int terms) {
  const bool result = terms == size_ && std::ranges::all_of(blocks, [&](int block) {
                        return belongs_in_output(block);
                      });
  const Place place = result ? Place::output : Place::scratch;
  append(blocks, sources, operand(place, terms));
  for (int block : blocks) {
    values_[block].place = place;
    values_[block].terms = terms;
  }
}

void Builder::append(Blocks blocks, std::span<const Operand> sources, Operand destination) {
  plan_.steps.push_back({add_to(plan_.block_pool, blocks), add_to(plan_.operand_pool, sources),
                         add_to<Operand>(plan_.operand_pool, {&destination, 1}), stage_});
}

void Builder::drop_unread_scratch() {
  std::vector<bool> read_later(values_.size());
  for (size_t i = plan_.steps.size(); i-- > 0;) {
    Step& step = plan_.steps[i];
    const Blocks blocks = plan_.blocks(step);
    if (names_scratch(plan_.destinations(step))) {
      if (std::ranges::none_of(blocks, [&](int block) -> bool { return read_later[block]; })) {
        step.destinations = {step.destinations.first + 1, step.destinations.count - 1};
      }
      for (int block : blocks) read_later[block] = false;
    }
    if (!names_scratch(plan_.sources(step))) continue;
    for (int block : blocks) read_later[block] = true;
  }
}

// A slot needs a copy for each stage from its first use to its last.
void Builder::assign_scratch() {
  std::vector<std::optional<int>> first_stage(values_.size());
  for (const Step& step : plan_.steps) {
    if (!names_scratch(plan_.sources(step)) && !names_scratch(plan_.destinations(step))) continue;
    for (int block : plan_.blocks(step)) {
      const int first = first_stage[block].value_or(step.stage);
      first_stage[block] = first;
      plan_.scratch_tiles = std::max(plan_.scratch_tiles, step.stage - first + 1);
    }
  }
  for (const auto& used : first_stage) {
    plan_.scratch_slot.push_back(used ? plan_.scratch_slots++ : -1);
  }
}

void Builder::count_stages() {
  if (plan_.steps.empty()) return;
  const int first = std::ranges::min(plan_.steps, {}, &Step::stage).stage;
  for (Step& step : plan_.steps) {
    step.stage -= first;
    plan_.stages = std::max(plan_.stages, step.stage + 1);
  }
}

}  // namespace tutti::algorithms
