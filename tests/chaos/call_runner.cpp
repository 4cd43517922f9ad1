#include "tests/chaos/call_runner.hpp"

#include <algorithm>
#include <cstring>
#include <deque>
#include <utility>

namespace tutti::testing::chaos {
namespace {

constexpr size_t max_call_bytes = 1 << 20;
constexpr size_t max_gpu_call_bytes = 128 << 10;  // The stand-in's kernels are slow.
constexpr size_t two_channels_bytes = 4 << 20;

Call draw_call(Dice& dice, int size, const Scenario& scenario) {
  Call call = random_call(dice, size, false);
  call.count %=
      (scenario.gpus > 0 ? max_gpu_call_bytes : max_call_bytes) / size / element_size(call.dtype);
  if (scenario.has_channels && element_size(call.dtype) >= 8) {
    const int blocks = call.operation <= Operation::broadcast ? 1 : size;
    call.count += two_channels_bytes / blocks / element_size(call.dtype) + 1;
  }
  return call;
}

// A message's first byte is its index. This pattern fills the rest.
Bytes pattern_of(const Event& event, int index) {
  const int sender = event.sends ? event.rank : event.peer;
  return random_bytes(derive(derive(event.comm, event.call), sender * 256 + index));
}

bool is_rooted(Operation operation) {
  using enum Operation;
  return operation == reduce || operation == broadcast || operation == gather ||
         operation == gatherv || operation == scatter || operation == scatterv;
}

// A failure leaves alone what a rank only passes to itself.
bool spares_first_output(const Call& call, int rank) {
  using enum Operation;
  const Operation operation = call.operation;
  if (operation == broadcast || operation == scatter || operation == scatterv)
    return rank == call.root;
  return rank == 0 && !reduces(operation);
}

}  // namespace

uint32_t to_bits(std::span<const int32_t> mask) {
  uint32_t bits = 0;
  for (size_t rank = 0; rank < mask.size(); ++rank) bits |= (mask[rank] != 0 ? 1U : 0U) << rank;
  return bits;
}

int identify(const Transfer& transfer) {
  transfer.mirror.fetch();
  const int index = static_cast<int>(transfer.buffer.bytes()[0]);
  const bool whole = holds(transfer.buffer.bytes().subspan(1), pattern_of(*transfer.event, index));
  return whole ? index : -1;
}

CallRunner::CallRunner(const Scenario& scenario, SharedState& shared, int process)
    : scenario_(scenario),
      shared_(shared),
      process_(process),
      journal_(shared.journals.at(process)),
      own_(derive(scenario.seed, 100 + process)),
      injector_(scenario, shared, process),
      gpu_(scenario.gpus > 0 ? Gpu::open(process % scenario.gpus) : nullptr) {}

Event& CallRunner::begin(const Event& event) {
  RANK_CHECK(journal_.count < Journal::capacity, "the program does not come to an end");
  Event& slot = *new (&journal_.slots[journal_.count]) Event(event);
  slot.process = process_;
  slot.began = now();
  ++journal_.count;
  journal_.phase = event.phase;
  return slot;
}

Event& CallRunner::begin(Group& group, Event event) {
  event.comm = group.name;
  event.rank = group.rank;
  if (event.phase == Phase::message) {
    event.call = group.step;
  } else if (event.phase != Phase::destroy) {
    event.call = group.calls++;
  }
  return begin(event);
}

bool CallRunner::end(Event& event, tutti_status status, Group* group, tutti_comm* child) {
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

std::vector<int32_t> CallRunner::read_mask(Group& group, Event& event, tutti_work* work) {
  std::vector<int32_t> mask(group.size);
  RANK_OK(work != nullptr ? tutti_work_active(work, mask.data())
                          : tutti_comm_active(group.comm, mask.data()));
  event.mask = group.mask = to_bits(mask);
  return mask;
}

tutti_options CallRunner::options(double timeout) {
  return {.struct_size = sizeof(tutti_options), .timeout = timeout};
}

void CallRunner::conclude(Group& group, const Posted& posted, tutti_status status) {
  if (posted.active != nullptr) return conclude_on_gpu(group, posted, status);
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
}

// A call has a handle, or has none, or is replayed from a graph.
tutti_status CallRunner::post_on_gpu(Posted& posted, tutti_options given) {
  constexpr std::array<std::byte, max_ranks * sizeof(int32_t)> no_mask{};
  std::byte* const active = gpu_->upload(no_mask);
  posted.mirror = Mirror(gpu_.get(), posted.trial.buffers());
  given.stream = gpu_->stream();
  given.memory = TUTTI_MEMORY_CUDA;
  given.active = reinterpret_cast<int32_t*>(active);
  const uint64_t way = own_.below(3);
  const auto post = [&] {
    return posted.trial.post(way == 0 ? &posted.work : nullptr, given,
                             std::bind_front(&Mirror::relocate, &posted.mirror));
  };
  const tutti_status status = way == 2 ? gpu_->replay(post) : post();
  if (status == TUTTI_OK) posted.active = active;
  return status;
}

// The mask that the kernel has written says how the call has ended. It is negative if the
// communicator has failed, and the host must then know that too.
void CallRunner::conclude_on_gpu(Group& group, const Posted& posted, tutti_status status) {
  Event& event = *posted.event;
  std::vector<int32_t> mask(group.size);
  gpu_->synchronize();
  gpu_->download(std::as_writable_bytes(std::span(mask)), posted.active);
  posted.mirror.fetch();
  const bool has_failed = mask[0] < 0;
  const bool lacks_root = is_rooted(posted.call.operation) && mask[posted.call.root] == 0;
  if (posted.work == nullptr) {
    status = has_failed ? tutti_comm_status(group.comm) : lacks_root ? TUTTI_PEER_LOST : TUTTI_OK;
  } else if (status == TUTTI_OK) {
    RANK_CHECK(read_mask(group, event, posted.work) == mask);
  }
  // A wait that is interrupted fails, though its kernel may have ended well.
  const bool is_poisoned = has_failed || lacks_root;
  RANK_CHECK(status != TUTTI_OK || !is_poisoned);
  if (!has_failed) event.mask = group.mask = to_bits(mask);
  if (end(event, status, &group)) return posted.trial.verify(mask);
  posted.trial.verify_surroundings();
  RANK_CHECK(!is_poisoned || spares_first_output(posted.call, group.rank) ||
             holds(posted.trial.output(), {std::byte{0xff}}));
}

void CallRunner::run_collectives(Group& group, Dice& dice, bool is_last_step) {
  std::deque<Posted> queued;
  const auto finish_queued = [&] {
    for (; !queued.empty(); queued.pop_front()) {
      journal_.phase = Phase::collective;
      conclude(group, queued.front(), tutti_work_wait(queued.front().work));
      RANK_OK(tutti_work_release(queued.front().work));
    }
  };

  for (uint64_t left = 1 + dice.below(3); left > 0 && !group.failed; --left) {
    Call call = draw_call(dice, group.size, scenario_);
    tutti_options given = options(scenario_.timeout());
    const Placement placement = random_placement(own_);
    Trial trial(group.comm, call, placement);
    const bool is_mismatched =
        injector_.enter(Phase::collective, group.comm, is_last_step && left == 1);
    if (is_mismatched) {
      alter(call, given, group.size);
      trial = Trial(group.comm, call, placement);
    }
    const bool needs_all =
        call.operation == Operation::allreduce || call.operation == Operation::barrier;
    Event& event =
        begin(group,
              {.phase = Phase::collective, .needs_all = needs_all, .is_mismatched = is_mismatched});
    Posted posted{std::move(trial), call, &event};
    const tutti_status status =
        gpu_ ? post_on_gpu(posted, given)
             : posted.trial.post(own_.one_in(2) ? &posted.work : nullptr, given);
    if (posted.work != nullptr) {
      queued.push_back(std::move(posted));
      continue;
    }
    conclude(group, posted, status);
    const uint32_t latest = group.mask;
    finish_queued();
    group.mask = latest;
  }
  finish_queued();
}

// The mismatched call also has different data, so a peer that uses any of it gets a wrong result.
void CallRunner::alter(Call& call, tutti_options& given, int size) {
  const Operation usual = call.operation;
  ++call.seed;
  if (usual != Operation::barrier && usual < Operation::reduce_scatterv && own_.one_in(2)) {
    call.count = call.count > 0 && own_.one_in(2) ? own_.below(call.count) : 2 * call.count + 1;
  } else if (own_.one_in(3)) {
    given.label = "odd";
  } else {
    while (call.operation == usual) call = draw_call(own_, size, scenario_);
  }
}

void CallRunner::exchange(Group& group, Dice& dice, bool is_last_step) {
  const bool may_break = scenario_.breaks_messages();
  // The late rank sends nothing, so no rank waits for it, and the rank that sends to it goes on to
  // destroy.
  const int late_rank = is_last_step ? scenario_.late_rank() : -1;
  const int distance = may_break ? 1 : 1 + static_cast<int>(dice.below(group.size - 1));
  // Three kinds of exchange: a burst of eager messages that fills a socket or a ring, messages too
  // large to be eager, or small messages.
  const bool is_burst = dice.one_in(is_last_step ? 2 : 8) || late_rank >= 0;
  const bool is_large = !is_burst && dice.one_in(3);
  const int count = is_burst ? 8 : 1 + static_cast<int>(dice.below(3));
  const size_t bytes = is_burst   ? 30'000
                       : is_large ? 40'000 + dice.below(400'000)
                                  : 8 + dice.below(1 << dice.below(14));
  const tutti_options given = options(may_break ? 2 * scenario_.silence : scenario_.timeout());

  std::vector<Transfer> posted;
  const auto post = [&](bool sends, Mode mode) {
    const int peer = (group.rank + (sends ? distance : group.size - distance)) % group.size;
    if ((sends ? group.rank : peer) == late_rank) return;
    if (!sends) {
      if (own_.one_in(8)) sleep_seconds(1e-3 * static_cast<double>(own_.below(30)));
      injector_.enter(Phase::message, group.comm, is_last_step);
    }
    // Either end may be host memory. Each direction has a stream, so neither waits for the other.
    tutti_options placed = given;
    if (gpu_ && !own_.one_in(4)) {
      placed.stream = gpu_->new_stream();
      placed.memory = TUTTI_MEMORY_CUDA;
    }
    for (int index = 0; index < count && !group.failed; ++index) {
      Event& event = begin(
          group,
          {.phase = Phase::message, .sends = sends, .peer = peer, .index = index, .bytes = bytes});
      Transfer transfer = start_transfer(group, event, mode, placed);
      if (transfer.work != nullptr) posted.push_back(std::move(transfer));
      // Each further message would wait for the whole timeout again.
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
  if (!may_break || group.failed || is_last_step) return;

  // Without this barrier, a rank could start the next exchange's short timeout while its peer is
  // still waiting for this exchange to time out.
  const tutti_options patient = options(scenario_.timeout());
  Event& event = begin(group, {.phase = Phase::collective, .needs_all = true});
  const tutti_status status = tutti_barrier(group.comm, &patient, nullptr);
  read_mask(group, event);
  end(event, status, &group);
}

// The returned transfer has a work handle if the caller must wait for it.
Transfer CallRunner::start_transfer(Group& group, Event& event, Mode mode,
                                    const tutti_options& given) {
  Transfer transfer{&event, Buffer(event.bytes, own_.one_in(4) ? Memory::mapped : Memory::heap)};
  std::byte* const data = transfer.buffer.data();
  if (event.sends) {
    data[0] = static_cast<std::byte>(event.index);
    fill(transfer.buffer.bytes().subspan(1), pattern_of(event, event.index));
  }
  // On CUDA memory, only a handle can tell that one transfer has failed.
  const bool is_on_gpu = given.memory == TUTTI_MEMORY_CUDA;
  if (is_on_gpu) transfer.mirror = Mirror(gpu_.get(), {transfer.buffer});
  tutti_work** const work = mode == Mode::blocking && !is_on_gpu ? nullptr : &transfer.work;
  const auto invoke = [&](auto function) {
    return function(group.comm, transfer.mirror.relocate(data), event.bytes, TUTTI_UINT8,
                    event.peer, event.call, &given, work);
  };
  const tutti_status status = event.sends ? invoke(tutti_send) : invoke(tutti_recv);
  if (transfer.work == nullptr) {
    end_transfer(group, transfer, status);
  } else if (mode == Mode::blocking) {
    end_transfer(group, transfer, finish(std::exchange(transfer.work, nullptr)));
  } else if (mode == Mode::dropped) {
    event.is_dropped = true;
    RANK_OK(tutti_work_release(std::exchange(transfer.work, nullptr)));
    group.dropped.push_back(transfer);
    journal_.phase = Phase::none;
  }
  return transfer;
}

void CallRunner::end_transfer(Group& group, const Transfer& transfer, tutti_status status) {
  Event& event = *transfer.event;
  if (status == TUTTI_OK && !event.sends) {
    event.received = identify(transfer);
    RANK_CHECK(event.received >= 0, "a receive with tag {} has wrong bytes", event.call);
  }
  end(event, status, &group);
  RANK_CHECK(transfer.buffer.guards_intact());
  // A peer that still read the buffer would now get wrong bytes.
  std::memset(transfer.buffer.data(), 0x5b, event.bytes);
}

}  // namespace tutti::testing::chaos
