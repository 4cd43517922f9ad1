// All ranks of a communicator derive its steps from its name. So ranks that failed at different
// calls and shrank together run the same program again, and need not agree on anything else.
#include "tests/chaos/program.hpp"

#include <unistd.h>

#include <algorithm>

#include "tests/chaos/call_runner.hpp"

namespace tutti::testing::chaos {
namespace {

// Each fault can cost a shrink, and so can each rank that leaves because of it.
constexpr int max_generation = 8;

enum class Next { finish, shrink, leave };

class Program : CallRunner {
 public:
  using CallRunner::CallRunner;

  void run(const Settings& settings) {
    tutti_comm* comm = init(settings);
    if (comm == nullptr && !journal_.rejoins && scenario_.breaks_init() && scenario_.replaces) {
      comm = init(settings);
    }
    if (comm != nullptr && scenario_.survives) {
      RANK_OK(tutti_comm_ticket(comm, journal_.ticket.data(), journal_.ticket.size()));
    }
    journal_.init_ended = now();
    if (journal_.rejoins) shared_.settled |= 1U << journal_.rank;
    if (comm != nullptr) use({.comm = comm, .name = first_comm});
  }

 private:
  tutti_comm* init(const Settings& settings) {
    const Phase phase = journal_.rejoins ? Phase::rejoin : Phase::init;
    const ConfigPointer config = make_config(settings);
    if (scenario_.has(FaultKind::interrupt)) {
      const auto ask = [](void* injector) -> int {
        return static_cast<Injector*>(injector)->interrupts();
      };
      RANK_OK(tutti_config_set_interrupt(config.get(), ask, &injector_));
    }
    tutti_comm* comm = nullptr;
    injector_.enter(phase, nullptr);
    Event& event = begin({.phase = phase, .rank = journal_.rank, .child = first_comm});
    const tutti_status status = tutti_comm_init(config.get(), &comm);
    end(event, status, nullptr, comm);
    return comm;
  }

  // Runs the group's program and those of its successors, and destroys them all.
  void use(Group group) {
    for (;;) {
      Next next = run_steps(group);
      std::optional<Group> successor;
      if (next == Next::shrink) {
        successor = shrink(group, group.is_temporary);
        if (!successor) next = Next::leave;
      }
      if (next == Next::leave && !group.is_temporary) leave();
      destroy(group);
      if (!successor) return;
      note_going_on();
      group = std::move(*successor);
    }
  }

  // Leaves the job early. The process may exit here, without destroying its communicators or
  // waiting for posted work.
  void leave() {
    journal_.left = now();
    if (own_.one_in(2)) return;
    injector_.finish();
    if (own_.one_in(2)) std::exit(EXIT_SUCCESS);
    _exit(EXIT_SUCCESS);
  }

  // Tells the supervisor that the job has continued without a rank. The program would end within
  // milliseconds, so it sleeps if a stopped or cut-off rank is to come back and find it running.
  void note_going_on() {
    shared_.went_on = now();
    shared_.supervisor.post();
    if (std::ranges::count(scenario_.faults, Until::others_go_on, &Fault::until) > 0) {
      sleep_seconds(0.1);
    }
  }

  Next run_steps(Group& group) {
    const bool is_first = group.is_first();
    if (is_first && journal_.rejoins) {
      if (!admit(group, true)) return group.failed ? Next::shrink : Next::leave;
      ++group.step;
    }
    const int steps = is_first ? scenario_.steps : group.is_temporary ? 2 : 3;
    for (; group.step < steps; ++group.step) {
      Dice dice(derive(derive(scenario_.seed, group.name), group.step));
      const bool is_last = is_first && group.step == steps - 1;
      const uint32_t mask_before = group.mask;
      if (is_first && group.step == scenario_.shrink_step) {
        std::optional<Group> temporary = shrink(group, true);
        if (!temporary) return Next::leave;
        use(std::move(*temporary));
      }
      if (is_first ? group.step == scenario_.split_step : !group.is_temporary && dice.one_in(6)) {
        split(group, dice);
      }
      if (!group.failed) run_collectives(group, dice, is_last);
      // A late rank gets its messages over a new link, whose buffers have not grown yet.
      const bool exchanges = is_first && scenario_.late_rank() >= 0
                                 ? is_last
                                 : dice.one_in(2) || is_last || scenario_.breaks_messages();
      if (!group.failed && exchanges && group.size > 1) exchange(group, dice, is_last);

      if (!group.failed && group.mask != mask_before) {
        if (is_first) {
          shared_.survivors_host = journal_.host;
          shared_.lost |= group.everybody & ~group.mask;
        }
        note_going_on();
        if (!group.is_temporary && own_.one_in(12)) return Next::leave;
        if (is_first && scenario_.replaces && !scenario_.breaks_init()) {
          admit(group, false);
        } else if (dice.one_in(2)) {
          return Next::shrink;
        }
      }
      if (group.failed) {
        return group.generation == max_generation || own_.one_in(8) ? Next::leave : Next::shrink;
      }
    }
    return is_first && scenario_.ends_in_shrink ? Next::shrink : Next::finish;
  }

  void split(Group& group, Dice& dice) {
    const int color = group.rank % (1 + static_cast<int>(dice.below(2)));
    const int key = dice.one_in(2) ? 0 : -group.rank;
    const uint64_t name = derive(derive(group.name, 1000 + group.step), color);
    tutti_comm* part = nullptr;
    injector_.enter(Phase::split, group.comm);
    Event& event = begin(group, {.phase = Phase::split, .child = name, .key = key});
    const tutti_status status = tutti_comm_split(group.comm, color, key, nullptr, &part);
    if (!end(event, status, &group, part)) return;
    use({.comm = part, .name = name, .generation = group.generation + 1, .is_temporary = true});
  }

  // Some ranks try again after a failure, which must not help one that is fenced.
  std::optional<Group> shrink(Group& group, bool is_temporary) {
    const uint64_t name = derive(group.name, group.shrinks);
    for (int tries = own_.one_in(2) ? 2 : 1; tries > 0; --tries) {
      tutti_comm* part = nullptr;
      injector_.enter(Phase::shrink, group.comm);
      Event& event = begin(group, {.phase = Phase::shrink, .child = name});
      const tutti_status status = tutti_comm_shrink(group.comm, nullptr, &part);
      if (!end(event, status, nullptr, part)) continue;
      ++group.shrinks;
      return Group{.comm = part,
                   .name = name,
                   .generation = group.generation + 1,
                   .is_temporary = is_temporary};
    }
    return std::nullopt;
  }

  // Calls admit until no more replacements are expected, and tells the admitted ones how far the
  // program has got. Returns false if the communicator fails, or if every rank that knew the
  // program's position is lost.
  bool admit(Group& group, bool is_new) {
    for (double pause = 0.002;; pause = std::min(1.5 * pause, 0.2)) {
      std::vector<int32_t> admitted(group.size);
      injector_.enter(Phase::admit, group.comm);
      if (is_new) group.calls = -2;
      Event& admission = begin(group, {.phase = Phase::admit});
      tutti_status status = tutti_comm_admit(group.comm, admitted.data());
      read_mask(group, admission);
      admission.admitted = to_bits(admitted);
      if (!end(admission, status, &group)) return false;
      RANK_CHECK(!is_new || admitted[group.rank] == 1);

      const uint32_t lost = group.everybody & ~group.mask;
      shared_.lost |= lost;
      Event& sharing = begin(group, {.phase = Phase::collective, .needs_all = true});
      std::array<int32_t, 4> state{group.calls, group.step, group.shrinks,
                                   (lost & ~shared_.settled) != 0};
      status = tutti_allreduce(group.comm, state.data(), state.data(), state.size(), TUTTI_INT32,
                               TUTTI_MAX, nullptr, nullptr);
      read_mask(group, sharing);
      const auto [calls, step, shrinks, is_awaited] = state;
      if (!end(sharing, status, &group) || calls == 0) return false;
      if (std::exchange(is_new, false)) {
        group.calls = calls;
        group.step = step;
        group.shrinks = shrinks;
        admission.call = calls - 2;
        sharing.call = calls - 1;
      }
      RANK_CHECK(calls == group.calls && step == group.step && shrinks == group.shrinks);
      if (is_awaited == 0) return true;
      sleep_seconds(pause);
    }
  }

  void destroy(Group& group) {
    injector_.enter(Phase::destroy, group.comm);
    Event& event = begin(group, {.phase = Phase::destroy});
    const tutti_status status = tutti_comm_destroy(group.comm);
    for (const Transfer& transfer : group.dropped) {
      RANK_CHECK(transfer.buffer.guards_intact());
      if (!transfer.event->sends) transfer.event->received = identify(transfer);
    }
    end(event, status);
  }
};

}  // namespace

void run_program(const Scenario& scenario, SharedState& shared, int process,
                 const Settings& settings) {
  Program(scenario, shared, process).run(settings);
}

}  // namespace tutti::testing::chaos
