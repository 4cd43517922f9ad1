// The checker: what a plan must look like, what each collective must deliver, and the simulation.
#include "tests/algorithms/checker.hpp"

#include <fmt/format.h>
#include <tutti/transport.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <deque>
#include <stdexcept>
#include <unordered_map>

namespace tutti::checker {
namespace {

using enum Collective;

class Fault : public std::runtime_error {
  using runtime_error::runtime_error;
};

void require(bool holds, const char* fault) {
  if (!holds) throw Fault(fault);
}

uint64_t mix(uint64_t a, uint64_t b) {
  uint64_t x = (a ^ std::rotl(b, 29)) * 0x9e3779b97f4a7c15 + b + 1;
  x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93;
  return x ^ (x >> 29);
}

struct Value {
  uint64_t sum = 0;    // The terms are random, so a missing or doubled term changes the sum.
  uint32_t order = 0;  // A hash of the tree of additions.
  int terms = 0;       // 0 where nothing has been written.
};

Value input_value(int rank, int block, int tile) {
  const uint64_t random = mix(mix(rank, block), tile);
  return {random, static_cast<uint32_t>(random), 1};
}

// Adds terms `first` to `last` - 1 in the reproducible order, S(first, last).
template <class Term>
Value add_up(size_t first, size_t last, const Term& term) {
  if (last - first == 1) return term(first);
  const size_t middle = first + std::bit_floor(last - first - 1);
  const Value a = add_up(first, middle, term);
  const Value b = add_up(middle, last, term);
  return {a.sum + b.sum, static_cast<uint32_t>(mix(a.order, b.order)), a.terms + b.terms};
}

void check_peers(std::span<const Operand> operands, int rank, int size) {
  std::vector<int> peers;
  for (const Operand& operand : operands) {
    if (operand.place != Place::peer) continue;
    require(0 <= operand.peer && operand.peer < size && operand.peer != rank, "no such peer");
    peers.push_back(operand.peer);
  }
  std::ranges::sort(peers);
  require(std::ranges::adjacent_find(peers) == peers.end(), "a peer appears twice");
}

void check_form(const Job& job, int rank) {
  const int size = static_cast<int>(job.plans.size());
  const Plan& plan = job.plans[rank];
  const Shape& shape = plan.shape;
  require(shape == job.plans[0].shape, "shapes differ");
  require(shape.message_blocks > 0 && shape.window_blocks > 0, "an empty shape");
  require(job.collective < reduce_scatter || shape.blocks == size, "not a block for each rank");
  require(plan.scratch_slots * plan.scratch_tiles <= shape.scratch_blocks, "too much scratch");
  require(std::ssize(plan.scratch_slot) == shape.blocks, "not a scratch entry for each block");
  int slots = 0;
  for (int slot : plan.scratch_slot) require(slot == -1 || slot == slots++, "slots do not ascend");
  require(slots == plan.scratch_slots, "slots are miscounted");

  for (const Step& step : plan.steps) {
    const auto sources = plan.sources(step);
    const auto destinations = plan.destinations(step);
    require(step.blocks.count > 0 && !sources.empty() && !destinations.empty(), "an empty step");
    require(std::ssize(plan.blocks(step)) <= shape.message_blocks, "too many blocks in a step");
    require(0 <= step.stage && step.stage < plan.stages, "no such stage");
    for (int block : plan.blocks(step))
      require(0 <= block && block < shape.blocks, "no such block");
    check_peers(sources, rank, size);
    check_peers(destinations, rank, size);
    const Operand& first = destinations.front();
    require(first.place != Place::input, "the input is written");
    for (const Operand& other : destinations.subspan(1)) {
      require(other.place == Place::peer, "a local destination is not the first");
      require(other.partial == first.partial, "partial flags differ between destinations");
    }
    for (const Operand& source : sources) {
      require(source.place != first.place || first.place == Place::peer ||
                  source.partial == first.partial,
              "a block changes its width in place");
    }
  }
}

class Simulation {
 public:
  Simulation(const Job& job, const Trial& trial)
      : job_(job),
        trial_(trial),
        size_(static_cast<int>(job.plans.size())),
        blocks_(job.plans[0].shape.blocks),
        ranks_(size_),
        sums_(blocks_ * trial.tiles),
        orders_(sums_.size()) {
    for (int rank = 0; rank < size_; ++rank) {
      const Plan& plan = job.plans[rank];
      Rank& state = ranks_[rank];
      state.outputs = output_count(rank);
      state.output.resize(state.outputs * trial.tiles);
      state.scratch.resize(plan.scratch_slots * plan.scratch_tiles);
      state.queues.resize(plan.operand_pool.size());
      for (const Step& step : plan.steps) {
        for (const Operand& from : plan.sources(step)) connect(rank, from, from.peer, rank);
        for (const Operand& to : plan.destinations(step)) connect(rank, to, rank, to.peer);
      }
    }
  }

  // Each rank in turn runs as far ahead as it can. Returns how many have finished.
  int run(int absent = -1) {
    for (bool moved = true; moved;) {
      moved = false;
      for (int i = 0; i < size_; ++i) {
        const int rank = trial_.tiles % 2 == 0 ? size_ - 1 - i : i;
        if (rank != absent) moved |= advance(rank);
      }
    }
    int finishers = 0;
    for (int rank = 0; rank < size_; ++rank) {
      // A kernel's channel ends only when its loans and its proxied messages are taken.
      finishers += finished(rank) && (!is_on_kernels() || ranks_[rank].outbox.empty()) ? 1 : 0;
    }
    return finishers;
  }

  void check_end() const {
    for (int rank = 0; rank < size_; ++rank) {
      const Rank& state = ranks_[rank];
      require(state.outbox.empty(), "a message is never received");
      if (job_.collective == barrier && size_ == 1) continue;
      for (int i = 0; i < state.outputs; ++i) {
        const int block = state.outputs == blocks_ ? i : rank;
        for (int tile = 0; tile < length(block, rank, block); ++tile) {
          require(state.output[tile * state.outputs + i].terms > 0, "an output is never written");
        }
      }
    }
  }

 private:
  struct Message {
    const Step* step;
    int tile;
    int readers;
    Place lent;  // The sender's buffer in which the values still are, or Place::peer.
    std::vector<Value> values;
  };

  // One direction of a link. The messages themselves stay in their sender's outbox.
  struct Queue {
    std::array<Message*, link_depth> messages{};
    int sent = 0;
    int received = 0;
  };

  struct Rank {
    int iteration = 0;
    size_t step = 0;
    int outputs = 0;
    std::vector<Value> output;
    std::vector<Value> scratch;
    std::vector<Queue*> queues;  // One for each operand of the plan.
    std::deque<Message> outbox;
    int window = 0;  // How many blocks the outbox holds.
  };

  [[nodiscard]] int output_count(int rank) const {
    const Collective collective = job_.collective;
    if (collective == reduce || collective == gather) return rank == job_.root ? blocks_ : 0;
    return collective == reduce_scatter || collective == scatter ? 1 : blocks_;
  }

  [[nodiscard]] bool has_input(int rank, int block) const {
    const Collective collective = job_.collective;
    if (collective == broadcast || collective == scatter) return rank == job_.root;
    return (collective != allgather && collective != gather) || block == rank;
  }

  // A block's length in tiles. In alltoall it depends on the pair of ranks, and in place it is the
  // same in both directions.
  [[nodiscard]] int length(int from, int to, int block) const {
    if (trial_.uneven == 0) return trial_.tiles;
    if (trial_.in_place && from > to) std::swap(from, to);
    const uint64_t name = job_.collective == alltoall ? mix(from, to) : block;
    return static_cast<int>(mix(trial_.uneven, name) % (trial_.tiles + 1));
  }

  [[nodiscard]] bool is_live(int rank, const Step& step, int block, int tile) const {
    const bool receives = job_.plans[rank].sources(step).front().place == Place::peer;
    return tile < (receives ? length(block, rank, block) : length(rank, block, block));
  }

  Value* output_cell(int rank, int block, int tile) {
    Rank& state = ranks_[rank];
    if (state.outputs == blocks_) return &state.output[tile * blocks_ + block];
    return state.outputs == 1 && block == rank ? &state.output[tile] : nullptr;
  }

  Value& cell(int rank, Place place, int block, int tile) {
    if (place == Place::output) {
      Value* value = output_cell(rank, block, tile);
      require(value != nullptr, "no such output");
      return *value;
    }
    const Plan& plan = job_.plans[rank];
    require(plan.scratch_slot[block] >= 0, "no scratch slot");
    const int copy = tile % plan.scratch_tiles;
    return ranks_[rank].scratch[copy * plan.scratch_slots + plan.scratch_slot[block]];
  }

  Value read(int rank, Place place, int block, int tile) {
    if (place != Place::input) {
      const Value value = cell(rank, place, block, tile);
      require(value.terms > 0, "a block is read before it is written");
      return value;
    }
    require(has_input(rank, block), "no such input");
    const Value* alias = trial_.in_place ? output_cell(rank, block, tile) : nullptr;
    return alias != nullptr && alias->terms > 0 ? *alias : input_value(rank, block, tile);
  }

  Value expected(int rank, int block, int tile) {
    if (reduces(job_.collective)) {
      Value& sum = sums_[tile * blocks_ + block];
      if (sum.terms > 0) return sum;
      const auto input = [&](int term) { return input_value(term, block, tile); };
      const auto sum_of_host = [&](int host) {
        const std::vector<int>& ranks = job_.hosts[host];
        return add_up(0, ranks.size(), [&](int index) { return input(ranks[index]); });
      };
      sum =
          job_.hosts.empty() ? add_up(0, size_, input) : add_up(0, job_.hosts.size(), sum_of_host);
      return sum;
    }
    if (job_.collective == alltoall) return input_value(block, rank, tile);
    const bool rooted = job_.collective == broadcast || job_.collective == scatter;
    return input_value(rooted ? job_.root : block, block, tile);
  }

  void write(int rank, Place place, int block, int tile, const Value& value) {
    Value& target = cell(rank, place, block, tile);
    if (place == Place::output) {
      require(target.terms == 0, "an output is written twice");
      const Value right = expected(rank, block, tile);
      require(value.sum == right.sum, "a wrong result");
      require(!job_.ordered || value.order == right.order, "the order is not S(0, size)");
      require(job_.hosts.empty() || value.order == right.order, "the order is not host by host");
      if (job_.collective == allreduce) {
        Value& first = orders_[tile * blocks_ + block];
        if (first.terms == 0) first = value;
        require(value.order == first.order, "the ranks add in different orders");
      }
    }
    target = value;
  }

  void connect(int rank, const Operand& operand, int from, int to) {
    if (operand.place == Place::peer) queue(rank, operand) = &links_[int64_t{from} * size_ + to];
  }

  // Null for a local operand.
  Queue*& queue(int rank, const Operand& operand) {
    return ranks_[rank].queues[&operand - job_.plans[rank].operand_pool.data()];
  }

  [[nodiscard]] bool finished(int rank) const {
    return ranks_[rank].iteration == trial_.tiles + job_.plans[rank].stages - 1;
  }

  [[nodiscard]] bool is_on_kernels() const { return !job_.kernel_steps.empty(); }

  bool advance(int rank) {
    const Plan& plan = job_.plans[rank];
    Rank& state = ranks_[rank];
    bool moved = false;
    for (; !finished(rank); ++state.iteration, state.step = 0) {
      for (size_t steps = 1; state.step < plan.steps.size(); state.step += steps) {
        if (is_on_kernels()) steps = job_.kernel_steps[rank][state.step].group_steps;
        const int tile = state.iteration - plan.steps[state.step].stage;
        due_.clear();
        for (const Step& step : std::span(plan.steps).subspan(state.step, steps)) {
          if (!is_due(rank, step, tile)) continue;
          if (!is_ready(rank, step)) return moved;
          due_.push_back(&step);
        }
        // A group's steps run last to first, which shows one that depends on another.
        for (; !due_.empty(); due_.pop_back(), moved = true) {
          try {
            require(steps == 1 || is_ready(rank, *due_.back()), "a group uses a link twice");
            perform(rank, *due_.back(), tile);
          } catch (const Fault& fault) {
            throw Fault(fmt::format("rank {}, step {}, tile {}: {}", rank,
                                    due_.back() - plan.steps.data(), tile, fault.what()));
          }
        }
      }
    }
    return moved;
  }

  [[nodiscard]] bool is_due(int rank, const Step& step, int tile) const {
    const auto live = [&](int block) { return is_live(rank, step, block, tile); };
    return (tile == 0 && trial_.forces_first_tile) ||
           (tile >= 0 && std::ranges::any_of(job_.plans[rank].blocks(step), live));
  }

  bool is_ready(int rank, const Step& step) {
    const Plan& plan = job_.plans[rank];
    for (const Operand& source : plan.sources(step)) {
      const Queue* link = queue(rank, source);
      if (link != nullptr && link->received == link->sent) return false;
    }
    const int window =
        is_on_kernels() ? 0 : ranks_[rank].window + static_cast<int>(step.blocks.count);
    return std::ranges::all_of(plan.destinations(step), [&](const Operand& destination) {
      const Queue* link = queue(rank, destination);
      return link == nullptr ||
             (link->sent - link->received < link_depth && window <= plan.shape.window_blocks);
    });
  }

  void list_live(int rank, const Step& step, int tile, std::vector<int>& blocks) const {
    const std::span<const int> all = job_.plans[rank].blocks(step);
    blocks.assign(all.begin(), all.end());
    if (trial_.uneven == 0) return;
    std::erase_if(blocks, [&](int block) { return !is_live(rank, step, block, tile); });
  }

  // Appends the oldest message's values to `terms_`, and releases it.
  void receive(int rank, const Step& step, const Operand& source) {
    Queue& link = *queue(rank, source);
    Message& message = *link.messages[link.received++ % link_depth];
    const Plan& sender_plan = job_.plans[source.peer];
    require(message.step->blocks.count == step.blocks.count,
            "the ends count the blocks differently");
    require(sender_plan.destinations(*message.step).front().partial == source.partial,
            "the ends have different partial flags");
    require(message.values.size() == live_.size(), "the ends have different lengths");
    if (message.lent != Place::peer) {
      list_live(source.peer, *message.step, message.tile, borrowed_);
      for (int block : borrowed_)
        terms_.push_back(read(source.peer, message.lent, block, message.tile));
    } else {
      terms_.insert(terms_.end(), message.values.begin(), message.values.end());
    }

    --message.readers;
    Rank& sender = ranks_[source.peer];
    while (!sender.outbox.empty() && sender.outbox.front().readers == 0) {
      sender.window -= static_cast<int>(sender.outbox.front().step->blocks.count);
      sender.outbox.pop_front();
    }
  }

  // An output never changes once it is written, so the host's loans matter only for the input.
  void send(int rank, const Step& step, int tile) {
    const Plan& plan = job_.plans[rank];
    Rank& state = ranks_[rank];
    const bool sends_input =
        step.sources.count == 1 && plan.sources(step).front().place == Place::input;
    Place lent = sends_input ? Place::input : Place::peer;
    if (is_on_kernels()) lent = job_.kernel_steps[rank][&step - plan.steps.data()].lent;
    if (lent == Place::input && trial_.in_place && !plan.lends_input_in_place) lent = Place::peer;
    Message& message = state.outbox.emplace_back(Message{&step, tile, 0, lent, results_});
    state.window += static_cast<int>(step.blocks.count);
    for (const Operand& destination : plan.destinations(step)) {
      Queue* link = queue(rank, destination);
      if (link == nullptr) continue;
      link->messages[link->sent++ % link_depth] = &message;
      ++message.readers;
    }
  }

  void check_flag(const Operand& operand, const Value& value) const {
    require(operand.partial == (1 < value.terms && value.terms < size_), "a wrong partial flag");
  }

  void perform(int rank, const Step& step, int tile) {
    const auto sources = job_.plans[rank].sources(step);
    const auto destinations = job_.plans[rank].destinations(step);
    require(sources.size() == 1 || reduces(job_.collective), "nothing is to be reduced");
    list_live(rank, step, tile, live_);
    terms_.clear();
    for (const Operand& source : sources) {
      if (source.place == Place::peer) {
        receive(rank, step, source);
      } else {
        for (int block : live_) terms_.push_back(read(rank, source.place, block, tile));
      }
    }

    const Operand& first = destinations.front();
    const bool sends = destinations.back().place == Place::peer;
    results_.clear();
    for (size_t i = 0; i < live_.size(); ++i) {
      const auto term = [&](size_t source) { return terms_[source * live_.size() + i]; };
      for (size_t source = 0; source < sources.size(); ++source) {
        check_flag(sources[source], term(source));
      }
      const Value result = sources.size() == 1 ? terms_[i] : add_up(0, sources.size(), term);
      if (first.place != Place::peer) write(rank, first.place, live_[i], tile, result);
      check_flag(first, result);
      if (sends) results_.push_back(result);
    }
    require(std::ranges::count(sources, Place::peer, &Operand::place) + 1 >= std::ssize(sources),
            "two sources are local");
    if (sends) send(rank, step, tile);
  }

  const Job& job_;
  Trial trial_;
  int size_;
  int blocks_;
  std::vector<Rank> ranks_;
  std::unordered_map<int64_t, Queue> links_;
  // For each tile and block: the expected sum, and the first result that any rank wrote.
  std::vector<Value> sums_;
  std::vector<Value> orders_;
  // Working space for the current step.
  std::vector<const Step*> due_;
  std::vector<int> live_;
  std::vector<int> borrowed_;
  std::vector<Value> terms_;
  std::vector<Value> results_;
};

}  // namespace

std::string find_fault(const Job& job, const Trial& trial) {
  const int size = static_cast<int>(job.plans.size());
  try {
    for (int rank = 0; rank < size; ++rank) check_form(job, rank);
    Simulation simulation(job, trial);
    require(simulation.run() == size, "deadlock");
    simulation.check_end();
  } catch (const Fault& fault) {
    return fault.what();
  }
  return {};
}

int finishers_without(const Job& job, int absent) { return Simulation(job, {}).run(absent); }

}  // namespace tutti::checker
