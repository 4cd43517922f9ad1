// All ranks of a communicator derive its steps from its name. So ranks that failed at different
// calls and shrank together run the same program again, and need not agree on anything else.
#include "tests/chaos/program.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>

#include "tests/chaos/injector.hpp"

namespace tutti::testing::chaos {
namespace {

// Each fault can cost a shrink, and so can each rank that leaves because of it.
constexpr int max_generation = 8;
constexpr size_t max_call_bytes = 1 << 20;

struct Transfer {
  Event* event;
  Buffer buffer;
  tutti_work* work = nullptr;
};

struct Group {
  bool is_first() const { return name == first_comm; }

  tutti_comm* comm;
  uint64_t name;
  int generation = 0;
  bool is_side = false;  // The rank returns to another communicator after this one.
  int rank = tutti_comm_rank(comm);
  int size = tutti_comm_size(comm);
  uint32_t everybody = (1U << size) - 1;
  int step = 0;
  int calls = 0;
  int shrinks = 0;
  uint32_t mask = everybody;
  bool failed = false;
  std::vector<Transfer> dropped;  // Their buffers must live until destroy.
};

enum class Next { finish, shrink, leave };
enum class Mode { blocking, handle, dropped };

uint32_t to_bits(std::span<const int32_t> mask) {
  uint32_t bits = 0;
  for (size_t rank = 0; rank < mask.size(); ++rank) bits |= (mask[rank] != 0 ? 1U : 0U) << rank;
  return bits;
}

// The bytes of a message, after its first, which is its index.
Bytes pattern_of(const Event& event, int index) {
  const int sender = event.sends ? event.rank : event.peer;
  return random_bytes(derive(derive(event.comm, event.call), sender * 256 + index));
}

// The index of the message that the buffer holds whole, or -1.
int identify(const Transfer& transfer) {
  const int index = static_cast<int>(transfer.buffer.bytes()[0]);
  const bool whole = holds(transfer.buffer.bytes().subspan(1), pattern_of(*transfer.event, index));
  return whole ? index : -1;
}

class Program {
 public:
  Program(const Scenario& scenario, SharedState& shared, int process)
      : scenario_(scenario),
        shared_(shared),
        process_(process),
        journal_(shared.journals.at(process)),
        own_(derive(scenario.seed, 100 + process)),
        injector_(scenario, shared, process) {}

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
  Event& begin(const Event& event) {
    RANK_CHECK(journal_.count < Journal::capacity, "the program does not come to an end");
    Event& slot = *new (&journal_.slots[journal_.count]) Event(event);
    slot.process = process_;
    slot.began = now();
    ++journal_.count;
    journal_.phase = event.phase;
    return slot;
  }

  Event& begin(Group& group, Event event) {
    event.comm = group.name;
    event.rank = group.rank;
    if (event.phase == Phase::message) {
      event.call = group.step;
    } else if (event.phase != Phase::destroy) {
      event.call = group.calls++;
    }
    return begin(event);
  }

  // Returns whether the call succeeded.
  bool end(Event& event, tutti_status status, Group* group = nullptr, tutti_comm* child = nullptr) {
    journal_.phase = Phase::none;
    event.status = status;
    if (status != TUTTI_OK) {
      std::strncpy(event.error.data(), tutti_last_error(), event.error.size() - 1);
      event.is_fatal = group == nullptr || tutti_comm_status(group->comm) != TUTTI_OK;
      if (group != nullptr) group->failed |= event.is_fatal;
      if (event.is_fatal) event.mask = 0;
    } else if (child != nullptr) {
      event.child_rank = tutti_comm_rank(child);
      event.child_size = tutti_comm_size(child);
    }
    std::atomic_ref(event.ended).store(now());
    return status == TUTTI_OK;
  }

  // Records the mask of the collective that has just ended, and returns it.
  std::vector<int32_t> read_mask(Group& group, Event& event, tutti_work* work = nullptr) {
    std::vector<int32_t> mask(group.size);
    RANK_OK(work != nullptr ? tutti_work_active(work, mask.data())
                            : tutti_comm_active(group.comm, mask.data()));
    event.mask = group.mask = to_bits(mask);
    return mask;
  }

  tutti_options options(double timeout) const {
    return {.struct_size = sizeof(tutti_options), .timeout = timeout};
  }

  tutti_comm* init(const Settings& settings) {
    const Phase phase = journal_.rejoins ? Phase::rejoin : Phase::init;
    const ConfigPointer config = make_config(settings);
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
        successor = shrink(group, group.is_side);
        if (!successor) next = Next::leave;
      }
      if (next == Next::leave && !group.is_side) leave();
      destroy(group);
      if (!successor) return;
      note_going_on();
      group = std::move(*successor);
    }
  }

  // May exit, with communicators and posted work as they are.
  void leave() {
    journal_.left = now();
    if (own_.one_in(2)) return;
    injector_.finish();
    if (own_.one_in(2)) std::exit(EXIT_SUCCESS);
    _exit(EXIT_SUCCESS);
  }

  // The program would end within milliseconds. A rank that comes back should find it running.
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
    const int steps = is_first ? scenario_.steps : group.is_side ? 2 : 3;
    for (; group.step < steps; ++group.step) {
      Dice dice(derive(derive(scenario_.seed, group.name), group.step));
      const bool is_last = is_first && group.step == steps - 1;
      const uint32_t mask_before = group.mask;
      if (is_first && group.step == scenario_.shrink_step) {
        std::optional<Group> side = shrink(group, true);
        if (!side) return Next::leave;
        use(std::move(*side));
      }
      if (is_first ? group.step == scenario_.split_step : !group.is_side && dice.one_in(6)) {
        split(group, dice);
      }
      if (!group.failed) run_collectives(group, dice, is_last);
      const bool exchanges = dice.one_in(2) || is_last || scenario_.has(FaultKind::reset);
      if (!group.failed && exchanges && group.size > 1) exchange(group, dice, is_last);

      if (!group.failed && group.mask != mask_before) {
        if (is_first) {
          shared_.survivors_host = journal_.host;
          shared_.lost |= group.everybody & ~group.mask;
        }
        note_going_on();
        if (!group.is_side && own_.one_in(12)) return Next::leave;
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

  // A few collectives, each of which a rank may block in or queue.
  void run_collectives(Group& group, Dice& dice, bool is_last_step) {
    struct Posted {
      Trial trial;
      Event* event;
      tutti_work* work = nullptr;
    };
    const auto conclude = [&](const Posted& posted, tutti_status status) {
      const std::vector<int32_t> mask = read_mask(group, *posted.event, posted.work);
      if (end(*posted.event, status, &group)) {
        posted.trial.verify(mask);
      } else {
        if (posted.event->mask != 0) {
          RANK_CHECK(contains(posted.event->error.data(), "is the root of"), "{}",
                     posted.event->error.data());
        }
        posted.trial.verify_surroundings();
      }
      posted.trial.spoil();
    };
    std::deque<Posted> queued;
    const auto finish_queued = [&] {
      for (; !queued.empty(); queued.pop_front()) {
        journal_.phase = Phase::collective;
        conclude(queued.front(), tutti_work_wait(queued.front().work));
        RANK_OK(tutti_work_release(queued.front().work));
      }
    };

    for (uint64_t left = 1 + dice.below(3); left > 0 && !group.failed; --left) {
      Call call = draw_call(dice, group.size);
      tutti_options given = options(scenario_.timeout());
      const Placement placement = random_placement(own_);
      Trial trial(group.comm, call, placement);
      const bool is_odd = injector_.enter(Phase::collective, group.comm, is_last_step && left == 1);
      if (is_odd) {
        alter(call, given, group.size);
        trial = Trial(group.comm, call, placement);
      }
      const bool needs_all =
          call.operation == Operation::allreduce || call.operation == Operation::barrier;
      Event& event =
          begin(group, {.phase = Phase::collective, .needs_all = needs_all, .is_odd = is_odd});
      Posted posted{std::move(trial), &event};
      const tutti_status status = posted.trial.post(own_.one_in(2) ? &posted.work : nullptr, given);
      if (posted.work != nullptr) {
        queued.push_back(std::move(posted));
        continue;
      }
      conclude(posted, status);
      const uint32_t latest = group.mask;
      finish_queued();
      group.mask = latest;
    }
    finish_queued();
  }

  static Call draw_call(Dice& dice, int size) {
    Call call = random_call(dice, size, false);
    call.count %= max_call_bytes / size / element_size(call.dtype);
    return call;
  }

  // The odd call has other data too, so a peer that takes any of it gets a wrong result.
  void alter(Call& call, tutti_options& given, int size) {
    const Operation usual = call.operation;
    ++call.seed;
    if (usual != Operation::barrier && usual < Operation::reduce_scatterv && own_.one_in(2)) {
      call.count = call.count > 0 && own_.one_in(2) ? own_.below(call.count) : 2 * call.count + 1;
    } else if (own_.one_in(3)) {
      given.label = "odd";
    } else {
      while (call.operation == usual) call = draw_call(own_, size);
    }
  }

  // Each rank sends some messages with one tag to the rank at some distance.
  void exchange(Group& group, Dice& dice, bool is_last_step) {
    const bool resets = scenario_.has(FaultKind::reset);
    const int distance = resets ? 1 : 1 + static_cast<int>(dice.below(group.size - 1));
    // Eager messages, so many that they fill a socket or a ring; offered ones; or small ones.
    const bool is_burst = dice.one_in(is_last_step ? 2 : 8);
    const bool is_large = !is_burst && dice.one_in(3);
    const int count = is_burst ? 8 : 1 + static_cast<int>(dice.below(3));
    const size_t bytes = is_burst   ? 30'000
                         : is_large ? 40'000 + dice.below(400'000)
                                    : 8 + dice.below(1 << dice.below(14));
    // A message that a reset has failed leaves its partner waiting, until this timeout.
    const tutti_options given = options(resets ? 2 * scenario_.silence : scenario_.timeout());

    std::vector<Transfer> posted;
    const auto post = [&](bool sends, Mode mode) {
      if (!sends) {
        injector_.enter(Phase::message, group.comm, is_last_step);
        if (own_.one_in(8)) sleep_seconds(1e-3 * static_cast<double>(own_.below(30)));
      }
      const int peer = (group.rank + (sends ? distance : group.size - distance)) % group.size;
      for (int index = 0; index < count && !group.failed; ++index) {
        Event& event = begin(group, {.phase = Phase::message,
                                     .sends = sends,
                                     .peer = peer,
                                     .index = index,
                                     .bytes = bytes});
        Transfer transfer = start_transfer(group, event, mode, given);
        if (transfer.work != nullptr) posted.push_back(std::move(transfer));
        // Each further one would wait for the whole timeout again.
        if (event.status == TUTTI_TIMEOUT) break;
      }
    };
    // A rank that blocks in one direction has posted the other first, so no cycle of waits forms.
    const bool sends_first = own_.one_in(2);
    post(sends_first, own_.one_in(3) ? Mode::dropped : Mode::handle);
    post(!sends_first,
         own_.pick<Mode>({Mode::blocking, Mode::blocking, Mode::handle, Mode::dropped}));
    for (const Transfer& transfer : posted) {
      journal_.phase = Phase::message;
      end_transfer(group, transfer, finish(transfer.work));
    }
    if (!resets || group.failed || is_last_step) return;

    // No rank may start the next exchange's short timeout while its peer waits out this one's.
    const tutti_options patient = options(scenario_.timeout());
    Event& event = begin(group, {.phase = Phase::collective, .needs_all = true});
    const tutti_status status = tutti_barrier(group.comm, &patient, nullptr);
    read_mask(group, event);
    end(event, status, &group);
  }

  // The result has a work if the caller is to wait for it.
  Transfer start_transfer(Group& group, Event& event, Mode mode, const tutti_options& given) {
    Transfer transfer{&event, Buffer(event.bytes, own_.one_in(4) ? Memory::mapped : Memory::heap)};
    std::byte* const data = transfer.buffer.data();
    if (event.sends) {
      data[0] = static_cast<std::byte>(event.index);
      fill(transfer.buffer.bytes().subspan(1), pattern_of(event, event.index));
    }
    tutti_work** const work = mode == Mode::blocking ? nullptr : &transfer.work;
    const auto invoke = [&](auto function) {
      return function(group.comm, data, event.bytes, TUTTI_UINT8, event.peer, event.call, &given,
                      work);
    };
    const tutti_status status = event.sends ? invoke(tutti_send) : invoke(tutti_recv);
    if (transfer.work == nullptr) {
      end_transfer(group, transfer, status);
    } else if (mode == Mode::dropped) {
      event.is_dropped = true;
      RANK_OK(tutti_work_release(std::exchange(transfer.work, nullptr)));
      group.dropped.push_back(transfer);
      journal_.phase = Phase::none;
    }
    return transfer;
  }

  void end_transfer(Group& group, const Transfer& transfer, tutti_status status) {
    Event& event = *transfer.event;
    if (status == TUTTI_OK && !event.sends) {
      event.received = identify(transfer);
      RANK_CHECK(event.received >= 0, "a receive with tag {} has wrong bytes", event.call);
    }
    end(event, status, &group);
    RANK_CHECK(transfer.buffer.guards_intact());
    // A peer that still read the buffer would now get wrong bytes.
    std::ranges::fill(transfer.buffer.bytes(), std::byte{0x5b});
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
    use({.comm = part, .name = name, .generation = group.generation + 1, .is_side = true});
  }

  // Some ranks try again after a failure, which must not help one that is fenced.
  std::optional<Group> shrink(Group& group, bool is_side) {
    const uint64_t name = derive(group.name, group.shrinks);
    for (int tries = own_.one_in(2) ? 2 : 1; tries > 0; --tries) {
      tutti_comm* part = nullptr;
      injector_.enter(Phase::shrink, group.comm);
      Event& event = begin(group, {.phase = Phase::shrink, .child = name});
      const tutti_status status = tutti_comm_shrink(group.comm, nullptr, &part);
      if (!end(event, status, nullptr, part)) continue;
      ++group.shrinks;
      return Group{
          .comm = part, .name = name, .generation = group.generation + 1, .is_side = is_side};
    }
    return std::nullopt;
  }

  // Admits until no lost rank's replacement is on its way, and tells newcomers where the program
  // is. Returns false if the communicator fails, or if all who knew that are lost.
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

  const Scenario& scenario_;
  SharedState& shared_;
  const int process_;
  Journal& journal_;
  Dice own_;  // For what each rank may choose for itself.
  Injector injector_;
};

}  // namespace

void run_program(const Scenario& scenario, SharedState& shared, int process,
                 const Settings& settings) {
  Program(scenario, shared, process).run(settings);
}

}  // namespace tutti::testing::chaos
