// A job of collectives on GPUs. Each rank has two actors: a stream, which launches the real kernel
// as Launcher does, and a host, which drives the real KernelWatch as GpuExecutor does.
//
// Every launch may yield, and a stream goes on only when Control::go says so. A wake-up that is
// lost is therefore a deadlock.
#include <numeric>

#include "algorithms/catalogue.hpp"
#include "lib/gpu/kernel_watch.hpp"
#include "lib/gpu/programs.hpp"
#include "tests/simulation/block.hpp"
#include "tests/simulation/jobs.hpp"
#include "tests/simulation/machines.hpp"
#include "tests/simulation/network.hpp"
#include "transports/cuda_ipc/interpreter.hpp"

namespace tutti::simulation {
namespace {

Group random_gpu_group(Dice& dice) {
  Group group{.size = int(dice.one_in(40)  ? 33 + dice.below(8)
                          : dice.one_in(6) ? 1 + dice.below(12)
                                           : 2 + dice.below(4)),
              .reproducible = dice.one_in(4)};
  group.narrow_partials = !group.reproducible && group.size <= 32 && dice.one_in(6);
  const bool has_losses = dice.one_in(6);
  for (int rank = 0; rank < group.size; ++rank) {
    if (!has_losses || !dice.one_in(4)) group.members.push_back(rank);
  }
  if (group.members.empty()) group.members.push_back(0);
  return group;
}

class GpuJob {
 public:
  GpuJob(uint64_t seed, Coverage& coverage)
      : world_(seed, coverage),
        dice_(world_.dice),
        group_(random_gpu_group(dice_)),
        is_heavy_(group_.size <= 4 && dice_.one_in(6)),
        interleaving_odds_(2 + world_.spread(8)),
        machines_(world_, group_, is_heavy_),
        network_(world_, group_.size,
                 dice_.one_in(2) ? Network::Windows::shared : Network::Windows::none, 2) {
    const std::span names = algorithm_names();
    settings_.algorithm = dice_.one_in(5) ? "auto" : names[dice_.below(names.size())];
    // A step of this one has two ports for each rank.
    if (group_.size > 32 && dice_.one_in(2)) settings_.algorithm = "two_shot";
    settings_.reproducible = group_.reproducible;
    settings_.narrow_partials = group_.narrow_partials;
    world_.add_ranks(2 * group_.size);
    // Packets are renewed at 2^30, and numbers wrap at 2^32.
    const uint32_t age =
        dice_.one_in(2) ? 0 : (dice_.one_in(2) ? 1U << 30 : 0U) - 1 - dice_.below(6);
    if (age > 1U << 31) coverage.meet("job: numbers wrap");
    for (const int member : group_.members) add_rank(member, age);
  }

  uint64_t run() {
    write_program();
    const uint64_t trouble = group_.members.size() > 1 ? dice_.below(8) : 7;
    if (trouble < 2) network_.plan_fault(1 + dice_.below(program_.size() * ranks_.size() * 64));
    if (trouble == 2) add_mistake();
    leaves_when_finished_ = dice_.one_in(2);
    for (const int member : group_.members) wake_stream(member);
    do {
      while (take_next_turn()) continue;
    } while (end_a_wait());
    for (const auto& [number, rank] : ranks_) {
      require(!mistake_ || rank.has_failed, "a rank passed a barrier after mismatched calls");
    }
    return program_.size();
  }

 private:
  struct Rank {
    cuda::Control control{.go = 1};
    std::vector<uint64_t> order_room = std::vector<uint64_t>(4096);
    device::ControlBlock control_block{control, std::as_writable_bytes(std::span(order_room))};
    std::optional<device::Programs> programs;
    std::optional<device::KernelWatch> watch;
    History history{Traffic::gpu};
    int number = 0;
    bool has_failed = false;
    bool has_left = false;
    bool is_ordered = false;  // The host has told a served launch to run.

    size_t call = 0;
    std::optional<Buffers> buffers;  // Those of a failed call stay, since a peer may yet read them.
    std::vector<cuda::UnevenBlock> uneven;
    device::PreparedProgram prepared;
    cuda::Launch launch;
    std::vector<uint32_t> blocks;
    bool is_in_call = false;
    bool is_in_launch = false;
  };

  struct Mistake {
    int rank;
    size_t call;
    Scenario scenario;
  };

  void add_rank(int number, uint32_t age) {
    device::Topology topology = machines_.topology_of(number);
    topology.takes_turns = true;
    Machines::age(topology, age);
    if (topology.has_proxied_links) world_.coverage.meet("job: proxied links");
    if (topology.spans_hosts) world_.coverage.meet("job: several hosts");
    Rank& rank = ranks_[number];
    rank.number = number;
    rank.programs.emplace(std::move(topology), settings_);
    rank.watch.emplace(rank.control_block, network_[number], rank.programs->topology);
  }

  // Sizes follow the slots, so that calls have a few tiles on each channel at most.
  void write_program() {
    const cuda::Geometry& geometry = ranks_.begin()->second.programs->topology.geometry;
    const size_t round = size_t{std::min(geometry.channels, 6U)} * geometry.max_payload_bytes;
    for (size_t left = 1 + dice_.below(group_.size > 12 ? 2
                                       : is_heavy_      ? 4
                                                        : 12);
         left > 0; --left) {
      if (!program_.empty() && dice_.one_in(4)) {
        program_.push_back(program_.back().repeated(world_));
        continue;
      }
      const size_t most = is_heavy_ || dice_.one_in(3)
                              ? dice_.below(round * (dice_.one_in(4) ? 8 : 2))
                              : world_.spread(11);
      Scenario scenario = Scenario::random(world_, group_, most);
      if (!is_forced(scenario.call())) scenario = Scenario::random(world_, group_, most);
      program_.push_back(std::move(scenario));
    }
  }

  [[nodiscard]] bool is_forced(const Call& call) const {
    return std::ranges::count(algorithms::catalogue(call.collective), settings_.algorithm,
                              &Algorithm::name) > 0;
  }

  void add_mistake() {
    const int rank = dice_.pick(group_.members);
    const size_t call = dice_.below(program_.size());
    mistake_ = {rank, call, program_[call].mistaken(world_, rank)};
    program_.emplace_back(group_);
  }

  void wake_stream(int rank) { world_.wake(group_.size + rank, world_.now); }

  bool take_next_turn() {
    const std::optional<int> actor = world_.next_turn();
    if (!actor) return false;
    Rank& rank = ranks_.at(*actor % group_.size);
    *actor < group_.size ? take_host_turn(rank) : take_stream_turn(rank);
    const std::optional<int> victim = network_.take_victim();
    if (victim && ranks_.contains(*victim)) fail(ranks_.at(*victim));
    return true;
  }

  // The stream.

  void take_stream_turn(Rank& rank) {
    if (rank.is_in_launch || rank.call == program_.size()) return;
    if (!rank.is_in_call) begin_call(rank);
    if (rank.launch.resumes && rank.control.go == 0) return;
    launch(rank);
    rank.launch.resumes = true;
    if (!rank.control_block.is_in_call()) end_call(rank);
    if (!rank.is_in_call || rank.control.go != 0) wake_stream(rank.number);
  }

  // Other actors take their turns in the middle of a launch too. The host polls, so it needs no
  // other reason for a turn than that its kernel has run.
  void launch(Rank& rank) {
    const std::function<void()> between = [&] {
      if (!dice_.one_in(interleaving_odds_)) return;
      world_.wake(rank.number, world_.now);
      for (uint64_t turns = 1 + world_.spread(3); turns > 0; --turns) take_next_turn();
    };
    rank.is_in_launch = true;
    std::swap(rank.blocks.front(), rank.blocks[dice_.below(rank.blocks.size())]);
    for (const uint32_t block : rank.blocks) {
      run_block(rank.launch, block, rank.blocks.size(), dice_.below(UINT32_MAX), between);
    }
    rank.is_in_launch = false;
    world_.wake(rank.number, world_.now);
  }

  template <uint32_t Capacity>
  static bool attach(cuda::Attachment<Capacity>& attachment, std::span<const std::byte> bytes) {
    attachment.bytes = bytes.size();
    if (bytes.size() > Capacity) attachment.elsewhere = device::address_of(bytes.data());
    if (bytes.size() > Capacity) return false;
    std::ranges::copy(bytes, reinterpret_cast<std::byte*>(attachment.here));
    return true;
  }

  void begin_call(Rank& rank) {
    const bool errs = mistake_ && mistake_->rank == rank.number && mistake_->call == rank.call;
    const Operation& operation =
        rank.buffers.emplace(world_, errs ? mistake_->scenario : program_[rank.call], rank.number)
            .operation();
    rank.prepared = rank.programs->prepare(operation);
    const auto ticket = uint32_t(rank.call + 1);
    rank.launch = {
        .state = machines_.pool_of(rank.number),
        .control = device::address_of(&rank.control),
        .ticket = ticket,
        .request = dice_.one_in(4) ? ticket : 0,
        .takes_turns = true,
        .may_yield = true,
        .arguments = device::arguments_of(operation, rank.number, group_.size, rank.uneven)};
    attach(rank.launch.blocks, std::as_bytes(std::span(rank.uneven)));
    if (rank.launch.request == 0) {
      rank.launch.schedule = rank.prepared.schedule;
      if (!attach(rank.launch.program, rank.prepared.program))
        world_.coverage.meet("call: a program outside the launch");
    }
    // A served launch is made before its channels are known, and so may have blocks to spare.
    rank.blocks.resize(
        1 + dice_.below(std::min(rank.prepared.channels, 4U) + (rank.launch.request != 0 ? 1 : 0)));
    std::iota(rank.blocks.begin(), rank.blocks.end(), 0);
    rank.is_in_call = true;
    count(rank, operation.call);
  }

  void end_call(Rank& rank) {
    const bool has_succeeded = rank.control_block.last_succeeded() == rank.launch.ticket;
    require(has_succeeded || rank.has_failed, "a kernel failed that was not stopped");
    // The launches that a call does not need must do nothing.
    if (dice_.one_in(8)) launch(rank);
    try {
      rank.buffers->verify(has_succeeded);
    } catch (const Violation& violation) {
      throw Violation(fmt::format("{}: {}", whereabouts(rank), violation.what()));
    }
    if (has_succeeded) rank.buffers.reset();
    rank.is_in_call = false;
    rank.call = has_succeeded ? rank.call + 1 : program_.size();
  }

  // The host.

  void take_host_turn(Rank& rank) {
    if (rank.has_failed || rank.has_left) return;
    try {
      network_[rank.number].disarm();
      drive(rank);
    } catch (const InjectedFailure&) {
      fail(rank);
    } catch (const BadMessage& bad) {
      if (!mistake_) {
        throw Violation(
            fmt::format("{}: rank {} is blamed for a good message", whereabouts(rank), bad.peer));
      }
      if (bad.kind == BadMessage::Kind::other_call) world_.coverage.meet("cause: another call");
      if (bad.kind == BadMessage::Kind::other_count) world_.coverage.meet("cause: another count");
      fail(rank);
    }
    if (rank.is_in_call && rank.control.go != 0) wake_stream(rank.number);
  }

  void drive(Rank& rank) {
    device::ControlBlock& control = rank.control_block;
    control.update(rank.history, [](const Call&) { return std::string(); });
    if (control.take_request() != 0) {
      control.give({.schedule = rank.prepared.schedule}, rank.prepared.program);
      rank.is_ordered = true;
    }
    const bool is_done = control.is_order_done();
    const bool moved = rank.watch->advance();
    if (is_done && std::exchange(rank.is_ordered, false))
      control.give({.kind = cuda::Order::Kind::succeed});
    control.resume(false);
    if (moved) return world_.wake(rank.number, world_.now);

    if (rank.call == program_.size()) {
      rank.has_left = leaves_when_finished_ && has_all_links(rank);
      if (rank.has_left) network_[rank.number].close();
    } else if (rank.watch->find_lost_link() && rank.watch->confirms_wait()) {
      if (!mistake_ && !network_.has_had_fault()) {
        throw Violation(fmt::format("{}: rank {} is called lost, though nothing has failed",
                                    whereabouts(rank), rank.watch->awaited_link().peer));
      }
      world_.coverage.meet("cause: a lost peer");
      fail(rank);
    }
  }

  // Where ranks take turns, set-up does not end without these links.
  bool has_all_links(const Rank& rank) {
    return std::ranges::all_of(group_.members, [&](int peer) {
      return peer == rank.number || network_[rank.number][device::proxy_link(peer)] != nullptr;
    });
  }

  void fail(Rank& rank) {
    rank.has_failed = true;
    rank.control_block.stop();
    network_[rank.number].close();
    wake_stream(rank.number);
  }

  // Nothing can move. That is a deadlock, unless the control plane would end the wait: it spreads
  // a failure, and it compares histories. Returns false if no rank is waiting.
  bool end_a_wait() {
    std::string waits;
    for (auto& [number, rank] : ranks_) {
      if (!rank.is_in_call) continue;
      require(!rank.has_failed, "a kernel does not end when it is stopped");
      const int peer = rank.watch->awaited_link().peer;
      waits += fmt::format("\n  {} awaits rank {}", whereabouts(rank), peer);
      if (peer < 0) continue;
      const Rank& other = ranks_.at(peer);
      const bool differs = mistake_ && find_difference(number, rank.history.snapshot(), peer,
                                                       other.history.snapshot());
      if (!differs && !other.has_failed) continue;
      if (!other.has_failed) world_.coverage.meet("cause: histories differ");
      fail(rank);
      return true;
    }
    if (!waits.empty()) throw Violation("deadlock:" + waits);
    return false;
  }

  void count(const Rank& rank, const Call& call) {
    Coverage& coverage = world_.coverage;
    const cuda::Schedule& schedule = rank.prepared.schedule;
    const cuda::ProgramView program = cuda::view_of(rank.prepared.program.data());
    if (rank.launch.request != 0) coverage.meet("call: served");
    if (rank.blocks.size() > 1) coverage.meet("call: several blocks");
    if (rank.blocks.size() < rank.prepared.channels) coverage.meet("call: channels share a block");
    if (schedule.tiles > uint64_t{cuda::queue_slots} * schedule.geometry.channels)
      coverage.meet("call: more tiles than slots");
    if (schedule.lends_input) coverage.meet("call: may lend");
    if (schedule.partial_size > rank.launch.arguments.element_size)
      coverage.meet("call: wide partial sums");
    if (std::ranges::any_of(
            std::span(program.groups, program.sizes->groups),
            [](const cuda::Group& its) { return its.operands > cuda::shared_ports; })) {
      coverage.meet("call: ports outside shared memory");
    }
    coverage.meet(
        fmt::format("{}{}", collective_names[size_t(call.collective)], call.uneven ? "v" : ""));
  }

  [[nodiscard]] std::string whereabouts(const Rank& rank) const {
    return fmt::format("rank {} of {} with algorithm={} in {}call {} on {} blocks, {}", rank.number,
                       group_.size, settings_.algorithm, rank.launch.request != 0 ? "served " : "",
                       rank.call, rank.blocks.size(),
                       describe(std::bit_cast<Call>(rank.launch.arguments.call), ""));
  }

  World world_;
  Dice& dice_;
  const Group group_;
  const bool is_heavy_;
  const uint64_t interleaving_odds_;
  Settings settings_;
  Machines machines_;
  std::vector<Scenario> program_;
  std::optional<Mistake> mistake_;
  bool leaves_when_finished_ = false;
  Network network_;
  std::map<int, Rank> ranks_;
};

}  // namespace

uint64_t run_gpu_calls(uint64_t seed, Coverage& coverage) { return GpuJob(seed, coverage).run(); }

}  // namespace tutti::simulation
