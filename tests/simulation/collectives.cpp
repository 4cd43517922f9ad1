// A job of collectives. Each rank drives the real executor as CollectiveLane does. No failure is
// spread over a control plane: a rank has to find its cause on its own links.
#include "algorithms/catalogue.hpp"
#include "lib/control/history.hpp"
#include "lib/engine/coalescer.hpp"
#include "lib/host/autotuner.hpp"

#include "tests/simulation/jobs.hpp"
#include "tests/simulation/network.hpp"
#include "tests/simulation/scenario.hpp"

namespace tutti::simulation {
namespace {

using Batch = std::vector<Scenario>;

int random_size(Dice& dice) {
  const uint64_t most = dice.one_in(12) ? 32 : dice.one_in(5) ? 16 : 8;
  return static_cast<int>(2 + dice.below(most - 1));
}

Cluster random_cluster(Dice& dice, int size) {
  Cluster cluster{.shared_memory = !dice.one_in(4), .oversubscription = dice.one_in(3) ? 4.0 : 1.0};
  const auto below = [&](int limit) { return static_cast<int>(dice.below(limit)); };
  const int hosts = dice.one_in(3) ? 1 : 1 + below(std::min(size, 6));
  const int order = below(3);
  const bool is_bound = dice.one_in(2);
  for (int rank = 0; rank < size; ++rank) {
    const int host = order == 0 ? rank % hosts : order == 1 ? rank * hosts / size : below(hosts);
    cluster.sites.push_back(is_bound ? Site{host, below(3) - 1, below(3) - 1} : Site{host});
  }
  if (dice.one_in(2)) cluster.channels = 2 + below(4);
  if (dice.one_in(3)) {
    cluster.depth = 2 + below(4);
    cluster.delay = 1e-4 * below(100);
  }
  return cluster;
}

class CollectiveJob {
 public:
  CollectiveJob(uint64_t seed, Coverage& coverage, bool hides_windows)
      : world_(seed, coverage),
        dice_(world_.dice),
        group_{random_size(dice_), {}, dice_.one_in(4)},
        cluster_(random_cluster(dice_, group_.size)),
        network_(world_, group_.size,
                 hides_windows ? Network::Windows::hidden : Network::Windows::shared,
                 cluster_.channels, cluster_.depth) {
    const std::span names = algorithm_names();
    settings_.algorithm = dice_.one_in(5) ? "auto" : names[dice_.below(names.size())];
    settings_.reproducible = group_.reproducible;
    settings_.narrow_partials = dice_.one_in(6);
    group_.narrow_partials = settings_.narrow_partials && !group_.reproducible;
    world_.add_ranks(group_.size);
    for (int rank = 0; rank < group_.size; ++rank) {
      group_.members.push_back(rank);
      ranks_.emplace_back(rank);
    }
    make_executors(cluster_);
    if (group_.size > 16) coverage.meet("job: more than 16 ranks");
  }

  // After a fault, some ranks go on without the others, as in a new epoch.
  uint64_t run() {
    // A backlog sends in `flush`, and nothing here would wake the reader of a real link for that.
    const bool is_real = group_.size <= 6 && cluster_.depth == 1 && dice_.one_in(16);
    if (is_real) network_.use_shared_memory();
    run_epoch(!is_real);
    while (network_.has_had_fault() && group_.members.size() > 1) {
      regroup();
      run_epoch(true);
    }
    return calls_;
  }

 private:
  enum class State : uint8_t { running, finished, failed };

  struct Rank {
    explicit Rank(int rank) : number(rank) {}

    int number;
    std::optional<Autotuner> executor;
    Coalescer coalescer;
    std::optional<History> history;
    State state = State::failed;

    size_t batch = 0;
    std::deque<Buffers> buffers;  // Of the batch's calls that have not ended.
    std::vector<Operation> operations;
    bool is_in_call = false;
  };

  struct Mistake {
    int rank;
    size_t batch;
    Batch calls;
  };

  void run_epoch(bool may_close) {
    write_program();
    const uint64_t trouble = may_close ? dice_.below(8) : 7;
    const size_t size = group_.members.size();
    if (trouble < 3) network_.plan_fault(1 + dice_.below(program_.size() * size * 16));
    if (trouble == 3 && size > 1) add_mistake();
    leaves_when_finished_ = may_close && dice_.one_in(2);
    for (const int member : group_.members) {
      Rank& rank = ranks_[member];
      rank.history.emplace(Traffic::collective);
      rank.state = State::running;
      rank.batch = 0;
      world_.wake(member, world_.now);
    }
    do {
      while (const std::optional<int> next = world_.next_turn()) {
        if (ranks_[*next].state == State::running) take_turn(ranks_[*next]);
        const std::optional<int> victim = network_.take_victim();
        if (victim && ranks_[*victim].state == State::running) fail(ranks_[*victim]);
      }
    } while (end_a_wait());

    size_t ended = 0;
    for (const int member : group_.members) {
      require(!mistake_ || ranks_[member].state == State::failed,
              "a rank passed a barrier that follows mismatched calls");
      ended = std::max(ended, ranks_[member].batch);
    }
    // Calls that no rank came to do not count.
    for (size_t batch = 0; batch < std::min(ended + 1, program_.size()); ++batch) {
      for (const Scenario& scenario : program_[batch]) count(scenario.call());
    }
  }

  // Most jobs make many small calls. A few make calls that span tiles and fill windows.
  void write_program() {
    mistake_.reset();
    program_.clear();
    const size_t size = group_.members.size();
    const bool is_heavy = dice_.one_in(5);
    const bool repeats =
        dice_.one_in(is_heavy ? 16 : 6);  // Long enough for trials of other methods.
    const size_t length = 1 + dice_.below(repeats ? 40 : is_heavy ? 8 : size > 16 ? 24 : 80);
    const auto any_call = [&] {
      if (!is_heavy) return favoured_call(world_.spread(dice_.one_in(12) ? 18 : 12));
      if (dice_.one_in(30)) return Scenario::streaming(world_, group_);
      return favoured_call(dice_.below((6 << 20) / (dice_.one_in(12) ? 2 : size)));
    };
    while (program_.size() < length) {
      Batch batch;
      if (!program_.empty() && repeats) {
        batch.push_back(program_.front().front().repeated(world_));
      } else if (!program_.empty() && dice_.one_in(4)) {
        const size_t earlier = dice_.one_in(2) ? program_.size() - 1 : dice_.below(program_.size());
        batch.push_back(program_[earlier].front().repeated(world_));
      } else if (!is_heavy && dice_.one_in(24)) {
        for (size_t calls = 2 + dice_.below(5); batch.size() < calls;) {
          const Scenario* before = batch.empty() ? nullptr : &batch.back();
          batch.push_back(dice_.one_in(5) ? any_call() : Scenario::fusable(world_, group_, before));
        }
      } else {
        batch.push_back(any_call());
      }
      program_.push_back(std::move(batch));
    }
  }

  // Prefers the collectives that have the forced algorithm.
  Scenario favoured_call(size_t most_bytes) {
    for (int tries = 1;; ++tries) {
      Scenario scenario = Scenario::random(world_, group_, most_bytes);
      if (tries == 2 || is_forced(scenario.call())) return scenario;
    }
  }

  // Whether the call is sure to run the algorithm that the setting names.
  [[nodiscard]] bool is_forced(const Call& call) const {
    if (call.pairwise() || (group_.reproducible && reduces(call.collective))) return false;
    return std::ranges::count(algorithms::catalogue(call.collective), settings_.algorithm,
                              &Algorithm::name) > 0;
  }

  void add_mistake() {
    const int rank = dice_.pick(group_.members);
    const size_t batch = dice_.below(program_.size());
    Batch calls = program_[batch];
    Scenario& wrong = calls[dice_.below(calls.size())];
    wrong = wrong.mistaken(world_, rank);
    mistake_ = {rank, batch, std::move(calls)};
    program_.push_back({Scenario(group_)});
  }

  void regroup() {
    network_.reopen();
    std::vector<int>& members = group_.members;
    for (size_t lost = dice_.below(members.size() / 2 + 1); lost > 0; --lost) {
      members.erase(members.begin() + static_cast<int>(dice_.below(members.size())));
      world_.coverage.meet("job: goes on without a rank");
    }
    Cluster rest = cluster_;
    rest.sites.clear();
    for (const int member : members) rest.sites.push_back(cluster_.sites[member]);
    make_executors(rest);
  }

  // The clock is so noisy that any method may win a trial.
  void make_executors(const Cluster& cluster) {
    const Autotuner::Options options{
        .clock = [this] { return static_cast<double>(world_.now + dice_.below(500)); },
        .min_tuned_bytes = 64,
        .share_bytes = 1};
    for (const int member : group_.members) {
      ranks_[member].executor.emplace(network_[member],
                                      Participants{cluster, group_.members, member, group_.size},
                                      settings_, no_helpers_, options);
    }
  }

  void take_turn(Rank& rank) {
    try {
      network_[rank.number].disarm();
      drive(rank);
    } catch (const Violation& violation) {
      throw Violation(fmt::format("{}: {}", whereabouts(rank), violation.what()));
    } catch (const InjectedFailure&) {
      fail(rank);
    } catch (const BadMessage& bad) {
      const bool is_withdrawn = bad.kind == BadMessage::Kind::withdrawn;
      if (is_withdrawn ? ranks_[bad.peer].state != State::failed : !mistake_) {
        throw Violation(
            fmt::format("{}: rank {} is blamed for a good message", whereabouts(rank), bad.peer));
      }
      if (bad.kind == BadMessage::Kind::other_call) world_.coverage.meet("cause: another call");
      if (bad.kind == BadMessage::Kind::other_count) world_.coverage.meet("cause: another count");
      fail(rank);
    } catch (const Failure& failure) {
      throw Violation(fmt::format("{}: {}", whereabouts(rank), failure.what()));
    }
  }

  void drive(Rank& rank) {
    Network::Node& links = network_[rank.number];
    if (!rank.is_in_call) begin_call(rank);
    const bool done = rank.executor->advance(dice_.one_in(2) ? &backoff_ : nullptr);
    if (done || rank.executor->moved()) links.wake_real_peers();
    if (done) return end_call(rank);
    if (rank.executor->moved()) return world_.wake(rank.number, world_.now);
    if (const std::optional<LinkId> lost = rank.executor->find_lost_link()) {
      require(links[*lost]->closed() && (mistake_ || network_.has_had_fault()),
              "a peer is called lost, though nothing has failed");
      world_.coverage.meet("cause: a lost peer");
      fail(rank);
    }
  }

  void begin_call(Rank& rank) {
    if (rank.buffers.empty()) {
      const bool errs = mistake_ && mistake_->rank == rank.number && mistake_->batch == rank.batch;
      rank.operations.clear();
      for (const Scenario& scenario : errs ? mistake_->calls : program_[rank.batch]) {
        const Buffers& buffers = rank.buffers.emplace_back(world_, scenario, rank.number);
        rank.operations.push_back(buffers.operation());
      }
    }
    const Operation& operation =
        rank.coalescer.begin(std::span(rank.operations).last(rank.buffers.size()));
    const uint64_t signature = rank.history->begin(operation.call, operation.label);
    rank.executor->start(operation, signature);
    const PreparedCall& prepared = rank.executor->channels().foremost().prepared();
    if (rank.executor->is_in_trial()) world_.coverage.meet("call: in a trial");
    if (!prepared.is_single_tile) {
      if (prepared.tiling_of(operation).tiles > 1) world_.coverage.meet("call: several tiles");
      const int channels = rank.executor->channels().channels_in_use();
      if (channels > 1) world_.coverage.meet("call: several channels");
      if (cluster_.depth > 1 &&
          std::cmp_greater(prepared.tiling_of(operation).tiles, channels * cluster_.depth)) {
        world_.coverage.meet("call: several groups of tiles");
      }
      if (prepared.streams(operation, false)) world_.coverage.meet("call: streaming stores");
    }

    rank.is_in_call = true;
  }

  void end_call(Rank& rank) {
    require(!network_[rank.number].is_in_use(), "a call ended while a link still needed the rank");
    rank.history->end();
    const size_t calls = rank.coalescer.end();
    if (calls > 1) world_.coverage.meet("call: fused");
    for (size_t call = 0; call < calls; ++call, rank.buffers.pop_front()) {
      rank.buffers.front().verify(true);
    }
    rank.is_in_call = false;
    if (!rank.buffers.empty() || ++rank.batch < program_.size()) {
      return world_.wake(rank.number, world_.now);
    }
    rank.state = State::finished;
    if (leaves_when_finished_) network_[rank.number].close();
  }

  void fail(Rank& rank) {
    network_[rank.number].close();
    for (const Buffers& buffers : rank.buffers) buffers.verify(false);
    rank.buffers.clear();
    rank.is_in_call = false;
    rank.state = State::failed;
  }

  // Nothing can move. That is a deadlock, unless a rank awaits one whose history differs, which
  // the watch would find. Returns false if no rank is waiting.
  bool end_a_wait() {
    std::string waits;
    for (Rank& rank : ranks_) {
      if (rank.state != State::running) continue;
      const int peer = rank.executor->awaited_link().peer;
      if (mistake_ && find_difference(rank.number, rank.history->snapshot(), peer,
                                      ranks_[peer].history->snapshot())) {
        world_.coverage.meet("cause: histories differ");
        fail(rank);
        return true;
      }
      constexpr std::array needs{"a link to", "a message of", "room from", "the reading of"};
      waits += fmt::format(
          "\n  {} awaits {} rank {}", whereabouts(rank),
          needs[static_cast<size_t>(rank.executor->channels().foremost().wait_reason().kind)],
          peer);
    }
    if (!waits.empty()) throw Violation("deadlock:" + waits);
    return false;
  }

  void count(const Call& call) {
    ++calls_;
    if (!is_forced(call)) return;
    world_.coverage.meet(
        fmt::format("{}: {}", collective_names[size_t(call.collective)], settings_.algorithm));
  }

  [[nodiscard]] std::string whereabouts(const Rank& rank) const {
    return fmt::format("rank {} of {} with algorithm={} in {}", rank.number, group_.size,
                       settings_.algorithm, rank.history->snapshot().last_call());
  }

  World world_;
  Dice& dice_;
  Group group_;
  Cluster cluster_;
  Settings settings_;
  Backoff backoff_{forever, false};  // A blocking call has one. This one reads no clock.
  Helpers no_helpers_{0, {}};
  std::vector<Batch> program_;
  std::optional<Mistake> mistake_;
  bool leaves_when_finished_ = false;
  uint64_t calls_ = 0;
  Network network_;
  std::deque<Rank> ranks_;
};

}  // namespace

uint64_t run_collectives(uint64_t seed, Coverage& coverage, bool hides_windows) {
  return CollectiveJob(seed, coverage, hides_windows).run();
}

}  // namespace tutti::simulation
