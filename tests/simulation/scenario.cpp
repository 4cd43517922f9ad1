#include "tests/simulation/scenario.hpp"

#include <cmath>

#include "lib/reduce/types.hpp"
#include "tests/support/reference.hpp"

namespace tutti::simulation {
namespace {

using enum Collective;
using testing::Bytes;

constexpr std::byte guard_byte{0xa5};
const Pattern guard_pattern{{&guard_byte, 1}};

tutti_dtype dtype_of(const Call& call) { return static_cast<tutti_dtype>(call.dtype); }
size_t size_of(const Call& call) { return testing::element_size(dtype_of(call)); }
bool adds(const Call& call) { return call.op == TUTTI_SUM || call.op == TUTTI_AVG; }

// Values whose sum or product is exact in float32, and so the same in any order. A complex product
// has a factor 2 + i and so no zero part, whose sign would depend on the order.
std::vector<double> exact_values(Dice& dice, const Call& call, size_t count, size_t place) {
  const bool is_complex = testing::is_complex(dtype_of(call));
  std::vector<double> values;
  for (size_t index = 0; index < count; ++index) {
    const double sign = dice.one_in(2) ? 1 : -1;
    if (call.op != TUTTI_PROD) {
      values.push_back(sign * static_cast<double>(dice.below(200)));
      if (is_complex) values.push_back(static_cast<double>(dice.below(200)));
    } else if (!is_complex) {
      values.push_back(std::ldexp(place < 12 && dice.one_in(3) ? 1.5 * sign : sign,
                                  static_cast<int>(dice.below(3)) - 1));
    } else if (place == 0 || (place < 12 && dice.one_in(2))) {
      values.insert(values.end(), {2 * sign, sign});
    } else {
      const double real = dice.one_in(2) ? sign : 0;
      values.insert(values.end(), {real, sign - real});
    }
  }
  return values;
}

// The same in every type: at most 8 of 32 ranks bring more than a sign, or more than zero.
std::vector<double> tiny_values(Dice& dice, const Call& call, size_t count, size_t place) {
  std::vector<double> values(count);
  for (size_t index = 0; index < count; ++index) {
    const int size = (call.op == TUTTI_PROD ? 1 : 0) + ((index + place) % 4 == 0 ? 1 : 0);
    values[index] = dice.one_in(2) ? size : -size;
  }
  return values;
}

// Values whose sum or product shows the order.
std::vector<double> rounding_values(Dice& dice, const Call& call, size_t count) {
  std::vector<double> values(count * (testing::is_complex(dtype_of(call)) ? 2 : 1));
  for (double& value : values) {
    value = (0.5 + static_cast<double>(dice.below(1'000'000)) / 1e6) * (dice.one_in(2) ? 1 : -1);
    if (adds(call)) value = std::ldexp(value, static_cast<int>(dice.below(12)) - 6);
  }
  return values;
}

Bytes scaled(tutti_dtype dtype, const Bytes& bytes, double factor) {
  std::vector<double> values = testing::decode(dtype, bytes);
  for (double& value : values) value *= factor;
  return testing::encode(dtype, values);
}

}  // namespace

Scenario Scenario::random(World& world, const Group& group, size_t most_bytes) {
  Dice& dice = world.dice;
  Scenario made(group);
  Call& call = made.call_;
  // Allreduce has the most algorithms, and the collectives that follow it have two forms each.
  const uint64_t choice = dice.below(18);
  call.collective =
      choice < 14 ? static_cast<Collective>(choice < 9 ? choice : choice - 5) : allreduce;
  call.uneven = choice >= 9 && choice < 14;
  if (call.collective == barrier) return made;
  if (is_rooted(call.collective)) call.root = dice.pick(group.members);
  made.choose_type(dice);
  made.choose_counts(world, most_bytes / size_of(call));
  made.choose_data(world);
  return made;
}

Scenario Scenario::streaming(World& world, const Group& group) {
  Scenario made(group);
  Call& call = made.call_;
  const size_t members = group.members.size();
  while (call.collective == barrier || (!call.uneven && members > 2)) {
    made = random(world, group, 1 << 10);
  }
  const size_t blocks = shares_one_buffer(call.collective) ? 1 : members;
  const size_t count = (32 << 20) / blocks / size_of(call) + 1 + world.spread(12);
  if (call.uneven) {
    const int from = call.collective == alltoall ? world.dice.pick(group.members) : 0;
    made.counts_[from * group.size + world.dice.pick(group.members)] = count;
    made.sum_up_counts();
  } else {
    call.count = count;
  }
  return made;
}

Scenario Scenario::fusable(World& world, const Group& group, const Scenario* before) {
  Scenario made(group);
  made.call_.collective = allreduce;
  if (before != nullptr && before->call_.collective == allreduce) {
    made.call_ = before->call_;
  } else {
    made.choose_type(world.dice);
  }
  made.call_.count = world.spread(world.dice.one_in(16) ? 16 : 9) / size_of(made.call_);
  made.choose_data(world);
  return made;
}

Scenario Scenario::repeated(World& world) const {
  Scenario made = *this;
  made.choose_data(world);
  return made;
}

Scenario Scenario::mistaken(World& world, int rank) const {
  Dice& dice = world.dice;
  Scenario made = *this;
  const int other = dice.pick(group_->members);
  if (call_.collective == alltoall && call_.uneven && other != rank) {
    const int size = group_->size;
    size_t& count = made.counts_[dice.one_in(2) ? rank * size + other : other * size + rank];
    count = count > 0 && dice.one_in(2) ? dice.below(count) : count + 1 + world.spread(17);
    return made;
  }
  if (call_.pairwise() && rank != call_.root && call_.collective != alltoall) {
    size_t& count = made.counts_[rank];
    count = count > 0 && dice.one_in(2) ? dice.below(count) : count + 1 + world.spread(17);
    return made;
  }
  while (made.call_ == call_) {
    if (dice.one_in(4)) {
      made = random(world, *group_, world.spread(16));
    } else if (dice.one_in(2) && is_rooted(call_.collective)) {
      made.call_.root = dice.pick(group_->members);
    } else if (dice.one_in(2) && !call_.uneven && call_.collective != barrier) {
      made.call_.count = dice.below(2 * call_.count + 2);
    } else if (call_.collective != barrier) {
      made.choose_type(dice);
    }
  }
  made.choose_data(world);
  return made;
}

void Scenario::choose_type(Dice& dice) {
  do {
    call_.dtype = dice.below(types.size());
    if (!reduces(call_.collective)) return;
    call_.op =
        dice.one_in(3) ? uint8_t{TUTTI_SUM} : static_cast<uint8_t>(dice.below(op_names.size()));
  } while (!testing::has_meaning(dtype_of(call_), static_cast<tutti_op>(call_.op)));
}

// An uneven form has blocks of like sizes, or a few that are as large as all the others together.
void Scenario::choose_counts(World& world, size_t most) {
  Dice& dice = world.dice;
  const size_t share = most / blocks() + 1;
  if (!call_.uneven) {
    call_.count = dice.one_in(24) ? 0 : share - dice.below(share) / 2;
    return;
  }
  const size_t size = group_->size;
  counts_.resize(call_.collective == alltoall ? size * size : size);
  const bool is_skewed = dice.one_in(2);
  for (size_t& count : counts_)
    count = dice.one_in(4) ? 0 : dice.below((is_skewed ? 8 : share) + 1);
  for (int large = 0; is_skewed && large < 2; ++large) {
    counts_[dice.below(counts_.size())] = most - dice.below(most + 1) / 2;
  }
  // Only where both directions have one count can a block of alltoall be in place.
  if (call_.collective == alltoall && dice.one_in(2)) {
    for (size_t from = 0; from < size; ++from) {
      for (size_t to = 0; to < from; ++to) counts_[from * size + to] = counts_[to * size + from];
    }
  }
  sum_up_counts();
}

void Scenario::sum_up_counts() {
  if (call_.pairwise()) return;
  call_.count = call_.detail = 0;
  for (const size_t count : counts_) {
    call_.count += count;
    call_.detail = mix(call_.detail, count);
  }
}

void Scenario::choose_data(World& world) {
  Dice& dice = world.dice;
  key_ = dice.below(UINT64_MAX);
  factors_.assign(group_->size, std::nullopt);
  if (!reduces(call_.collective) || call_.collective == barrier) return;

  // Periods are primes that differ from call to call, so no misplaced slice looks right for long.
  constexpr std::array<size_t, 6> periods{7, 11, 13, 17, 19, 37};
  const size_t period = periods[dice.below(periods.size())];
  const tutti_dtype dtype = dtype_of(call_);
  const bool rounds_each_step = group_->narrow_partials && size_of(call_) < 4;
  const bool has_factors =
      testing::is_floating(dtype) && adds(call_) && !rounds_each_step && dice.one_in(3);
  inputs_.assign(group_->size, {});
  std::vector<Bytes> terms;
  for (const int rank : group_->members) {
    Bytes& input = inputs_[rank];
    if (!testing::is_floating(dtype)) {
      input.resize(period * size_of(call_));
      Pattern::noise(dice.below(UINT64_MAX)).fill(input);
      for (size_t index = 0; dtype == TUTTI_BOOL && index < period; ++index) {
        if (dice.below(group_->members.size() + 1) <
            (index % 2 == 0 ? 1 : group_->members.size())) {
          input[index] = {};
        }
      }
    } else if (rounds_each_step) {
      input = testing::encode(dtype, tiny_values(dice, call_, period, terms.size()));
    } else {
      input = testing::encode(dtype, group_->reproducible
                                         ? rounding_values(dice, call_, period)
                                         : exact_values(dice, call_, period, terms.size()));
    }
    // A product with one of these is rounded once, whether it is made in float32 or float64.
    constexpr std::array<double, 4> choices{-1, 0.5, 2, 3};
    if (has_factors && !dice.one_in(3)) factors_[rank] = choices[dice.below(choices.size())];
    terms.push_back(factors_[rank] ? scaled(dtype, input, *factors_[rank]) : input);
  }
  result_ = testing::reduce(dtype, static_cast<tutti_op>(call_.op), terms);
}

int Scenario::blocks() const { return shares_one_buffer(call_.collective) ? 1 : group_->size; }

bool Scenario::reads(int rank, int block) const {
  const Collective collective = call_.collective;
  if (collective == broadcast || collective == scatter) return rank == call_.root;
  return collective == allgather || collective == gather ? block == rank : collective != barrier;
}

bool Scenario::writes(int rank, int block) const {
  const Collective collective = call_.collective;
  if (collective == reduce || collective == gather) return rank == call_.root;
  return collective == reduce_scatter || collective == scatter ? block == rank
                                                               : collective != barrier;
}

size_t Scenario::count(int from, int to) const {
  if (!call_.uneven) return call_.count;
  if (call_.collective == alltoall) return counts_[from * group_->size + to];
  return counts_[call_.collective == allgather || call_.collective == gather ? from : to];
}

size_t Scenario::phase(int block) const {
  return call_.collective == reduce_scatter ? block * size_of(call_) % result_.size() : 0;
}

Pattern Scenario::input(int from, int to) const {
  if (reduces(call_.collective)) return {inputs_[from], phase(to)};
  const bool is_personal = call_.collective == alltoall || call_.collective == scatter;
  return Pattern::noise(mix(mix(key_, from), is_personal ? to : 0));
}

std::optional<Pattern> Scenario::output(int rank, int block) const {
  const Collective collective = call_.collective;
  if (reduces(collective)) return Pattern{result_, phase(block)};
  if (collective == broadcast || collective == scatter) return input(call_.root, rank);
  if (!std::ranges::binary_search(group_->members, block)) return std::nullopt;
  return input(block, rank);
}

Buffers::Buffers(World& world, const Scenario& scenario, int rank)
    : scenario_(scenario), rank_(rank), ins_(scenario.blocks()), outs_(scenario.blocks()) {
  const size_t each = size_of(scenario.call_);
  for (int block = 0; block < scenario.blocks(); ++block) {
    if (scenario.reads(rank, block)) ins_[block] = {0, scenario.count(rank, block) * each, true};
    if (scenario.writes(rank, block)) outs_[block] = {0, scenario.count(block, rank) * each, true};
  }
  lay_out(world);
  for (const Extent& guard : guards_) std::ranges::fill(bytes(guard), guard_byte);
  for (int block = 0; block < scenario.blocks(); ++block) {
    if (!is_in_place(block)) std::ranges::fill(bytes(outs_[block]), guard_byte);
    if (ins_[block].exists) input(block).fill(bytes(ins_[block]));
  }
  describe_operation(world);
}

// In place, the side with fewer blocks lies within the other.
void Buffers::lay_out(World& world) {
  Dice& dice = world.dice;
  const bool uneven = scenario_.call_.uneven;
  const bool in_place = dice.one_in(2);
  size_t end = 0;
  const auto add_guard = [&] {
    guards_.push_back({end, 16 + dice.below(17), true});
    end += guards_.back().size;
  };
  const auto blocks_of = [](const auto& side) {
    return std::ranges::count_if(side, &Extent::exists);
  };
  const bool is_in_wider = blocks_of(ins_) > blocks_of(outs_);
  std::vector<Extent>& wide = is_in_wider ? ins_ : outs_;
  std::vector<Extent>& narrow = is_in_wider ? outs_ : ins_;
  for (std::vector<Extent>* side : {&wide, &narrow}) {
    add_guard();
    const bool has_gaps = uneven && dice.one_in(2);
    const bool is_reversed = uneven && dice.one_in(4);
    for (size_t index = 0; index < wide.size(); ++index) {
      const size_t block = is_reversed ? wide.size() - 1 - index : index;
      Extent& extent = (*side)[block];
      if (!extent.exists) continue;
      if (side == &narrow && in_place && wide[block].exists && wide[block].size == extent.size &&
          !(uneven && dice.one_in(8))) {
        extent.offset = wide[block].offset;
        continue;
      }
      if (has_gaps && dice.one_in(2)) add_guard();
      extent.offset = end;
      end += extent.size;
    }
  }
  add_guard();
  memory_ = std::make_unique_for_overwrite<std::byte[]>(end);
}

void Buffers::describe_operation(World& world) {
  const Call& call = scenario_.call_;
  operation_.call = call;
  if (call.collective != barrier) operation_.factor = scenario_.factors_[rank_];
  for (size_t block = 0; block < ins_.size(); ++block) operation_.in_place |= is_in_place(block);
  if (operation_.in_place) world.coverage.meet("call: in place");
  if (operation_.factor) world.coverage.meet("call: with a factor");

  const auto start_of = [&](const Extent& extent) {
    return extent.size > 0 ? bytes(extent).data() : nullptr;
  };
  if (!call.uneven) {
    const auto first_of = [&](const std::vector<Extent>& side) {
      return start_of(side[side.front().exists || side.size() == 1 ? 0 : rank_]);
    };
    operation_.in = first_of(ins_);
    operation_.out = first_of(outs_);
    return;
  }
  blocks_.resize(2 * ins_.size());
  const std::span ins = std::span(blocks_).first(ins_.size());
  const std::span outs = std::span(blocks_).last(ins_.size());
  for (size_t block = 0; block < ins.size(); ++block) {
    ins[block] = {start_of(ins_[block]), ins_[block].size / size_of(call)};
    outs[block] = {start_of(outs_[block]), outs_[block].size / size_of(call)};
    if (call.collective == alltoall) continue;
    ins[block].count = outs[block].count = std::max(ins[block].count, outs[block].count);
  }
  operation_.ins = ins;
  operation_.outs = outs;
}

bool Buffers::is_in_place(size_t block) const {
  return ins_[block].size > 0 && outs_[block].size > 0 && ins_[block].offset == outs_[block].offset;
}

Pattern Buffers::input(int block) const { return scenario_.input(rank_, block); }

void Buffers::verify(bool succeeded) const {
  const Call& call = scenario_.call_;
  const auto check = [&](const Extent& extent, const Pattern& pattern, const char* what,
                         int block) {
    const std::optional<size_t> at = pattern.find_difference(bytes(extent));
    if (!at) return;
    throw Violation(fmt::format("{}{}: {} in element {} of block {}", describe(call, ""),
                                operation_.in_place ? " in place" : "", what, *at / size_of(call),
                                block));
  };
  for (const Extent& guard : guards_) {
    require(!guard_pattern.find_difference(bytes(guard)), "a call wrote outside its outputs");
  }
  for (int block = 0; block < std::ssize(ins_); ++block) {
    if (ins_[block].exists && !is_in_place(block)) {
      check(ins_[block], input(block), "the input changed", block);
    }
    if (!outs_[block].exists || !succeeded) continue;
    const Pattern before = is_in_place(block) ? input(block) : guard_pattern;
    check(outs_[block], scenario_.output(rank_, block).value_or(before), "a wrong result", block);
  }
}

}  // namespace tutti::simulation
