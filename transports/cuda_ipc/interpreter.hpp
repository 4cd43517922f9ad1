// Runs a program on one thread block, in the order that algorithms/plan.hpp defines. A group of
// steps is done whole or not at all, so the block can stop at any wait and go on in a later launch.
// kernel.hpp says what a Machine is.
#pragma once

#include <cstddef>

#include "transports/cuda_ipc/move.hpp"
#include "transports/cuda_ipc/program.hpp"

namespace tutti::cuda {

enum class Outcome : uint8_t { done, yielded, stopped, cancelled };

inline constexpr uint32_t shared_ports = 64;

// What the threads of a block share. Some of them write a field, and a barrier follows.
struct Shared {
  State::Calls calls;  // With the current call counted.
  Cursor cursor;
  Order order;
  bool has_failed;
  bool has_ended;
  Outcome outcome;
  uint32_t exits;
  Port ports[shared_ports];
  uint64_t program[1024];
  uint64_t blocks[256];
};

// One block's view of its rank's control block, and its way of waiting.
template <class Machine>
class Waiter {
 public:
  TUTTI_INLINE Waiter(Machine& machine, Shared& shared, const Launch& launch)
      : machine_(machine), shared_(shared), launch_(launch) {}

  // Waits until `lacks(thread)` holds for no thread. On one thread, `explain` returns the low half
  // of BlockStatus::wait. Only a wait that lasts touches pinned memory.
  template <class Lacks, class Explain>
  TUTTI_INLINE Outcome wait(const Cursor& cursor, const Lacks& lacks, const Explain& explain) {
    constexpr uint32_t spins_between_looks = 64;
    uint32_t spins = 0;
    while (machine_.any(lacks)) {
      Machine::pause();
      if (++spins % spins_between_looks != 0) continue;
      if (machine_.any([&](int thread) { return thread == 0 && gives_up(cursor, explain()); })) {
        return shared_.outcome;
      }
    }
    if (spins >= spins_between_looks || launch_.takes_turns) {
      machine_.each([&](int thread) {
        if (thread == 0) report(cursor, BlockStatus::none);
      });
    }
    return Outcome::done;
  }

  [[nodiscard]] TUTTI_INLINE Address status() const {
    return launch_.control + offsetof(Control, blocks) + machine_.block() * sizeof(BlockStatus);
  }

  // The fence lets the host tell the peers that all before this point has been sent. The host
  // may miss any report, so none may look like one of an earlier call.
  TUTTI_INLINE void report(const Cursor& cursor, uint32_t reason) const {
    const uint64_t run = (shared_.calls.count * 31 + cursor.order) * 0x9e3779b1;
    const uint64_t place = run + (cursor.iteration * 8191 + cursor.group) * 131 + cursor.channel;
    Machine::fence();
    Machine::post(status() + offsetof(BlockStatus, wait), place << 32 | reason);
  }

 private:
  TUTTI_INLINE bool gives_up(const Cursor& cursor, uint32_t reason) {
    const Address control = launch_.control;
    const Address beats = status() + offsetof(BlockStatus, beats);
    Machine::post(control + offsetof(Control, timeout),
                  bits_as<uint64_t>(launch_.arguments.timeout));
    report(cursor, reason);
    Machine::post(beats, Machine::template peek<uint64_t>(beats) + 1);

    const auto cancelled = Machine::template peek<uint32_t>(control + offsetof(Control, cancelled));
    shared_.outcome =
        Machine::acquire(control + offsetof(Control, stop)) != 0 ? Outcome::stopped
        : cursor.order != 0 && cancelled == cursor.order && reason != BlockStatus::order
            ? Outcome::cancelled
        : launch_.may_yield ? Outcome::yielded
                            : Outcome::done;
    return shared_.outcome != Outcome::done;
  }

  Machine& machine_;
  Shared& shared_;
  const Launch& launch_;
};

template <class Machine>
class Interpreter {
 public:
  TUTTI_INLINE Interpreter(Machine& machine, Shared& shared, const Launch& launch,
                           const Schedule& schedule, const void* program, const UnevenBlock* uneven,
                           uint64_t signature)
      : machine_(machine),
        shared_(shared),
        launch_(launch),
        call_(launch.arguments),
        schedule_(schedule),
        program_(view_of(program)),
        uneven_(uneven),
        signature_(signature) {}

  // Every block of every rank takes its channels in ascending order. So the lowest channel that is
  // not finished runs on all ranks, however many blocks each has.
  TUTTI_INLINE Outcome run(Cursor& cursor) {
    const uint32_t channels = schedule_.geometry.channels;
    const Program& sizes = *program_.sizes;
    for (; cursor.channel < channels && cursor.channel < schedule_.tiles;
         cursor = {cursor.order, cursor.channel + machine_.blocks()}) {
      channel_ = cursor.channel;
      const uint64_t left = schedule_.tiles - channel_;
      const uint64_t turns = left <= channels ? 1 : (left - 1) / channels + 1;
      for (; cursor.iteration < turns + sizes.stages - 1; ++cursor.iteration, cursor.group = 0) {
        for (; cursor.group < sizes.groups; ++cursor.group) {
          const Group group = program_.groups[cursor.group];
          turn_ = cursor.iteration - group.stage;  // A negative one wraps, and is skipped too.
          if (turn_ >= turns) continue;
          const Outcome outcome = run_group(group, cursor);
          if (outcome != Outcome::done) return outcome;
        }
      }
      const Outcome outcome = schedule_.drains ? drain(cursor) : Outcome::done;
      if (outcome != Outcome::done) return outcome;
    }
    return Outcome::done;
  }

 private:
  // Signatures are random, so one that is closer than this differs only by a count.
  static constexpr uint64_t plausible_count = uint64_t{1} << 48;

  enum class Arrival : uint8_t { there, missing, wrong };

  [[nodiscard]] TUTTI_INLINE uint64_t tile() const {
    return turn_ * schedule_.geometry.channels + channel_;
  }
  [[nodiscard]] TUTTI_INLINE uint64_t begin_of(uint32_t block) const {
    return tile() * schedule_.tile_stride + block * schedule_.block_stride;
  }
  [[nodiscard]] TUTTI_INLINE uint64_t length_of(const Step& step, uint32_t block) const {
    if (!call_.is_uneven) return call_.count;
    return step.from == Place::peer ? uneven_[block].out_count : uneven_[block].in_count;
  }
  // The elements of a block in this tile.
  [[nodiscard]] TUTTI_INLINE uint32_t count_of(const Step& step, uint32_t block) const {
    const uint64_t begin = begin_of(block), end = length_of(step, block);
    return begin >= end ? 0 : end - begin < schedule_.slice ? end - begin : schedule_.slice;
  }

  [[nodiscard]] TUTTI_INLINE Address address_of(Place place, Block block) const {
    if (place == Place::peer) return 0;
    if (place == Place::scratch) {
      const Program& sizes = *program_.sizes;
      const uint64_t slot = turn_ % sizes.scratch_copies * sizes.scratch_slots + block.scratch_slot;
      return schedule_.scratch + Address{channel_} * queue_slots * schedule_.geometry.slot_bytes +
             slot * in_whole_packs(schedule_.slice * schedule_.partial_size);
    }
    const bool is_input = place == Place::input;
    Address start = is_input ? call_.in : call_.out;
    if (call_.is_uneven) {
      start = is_input ? uneven_[block.number].in : uneven_[block.number].out;
    } else if (is_input ? call_.many_in : call_.many_out) {
      start += block.number * call_.count * call_.element_size;
    }
    return start + begin_of(block.number) * call_.element_size;
  }

  [[nodiscard]] TUTTI_INLINE Address counts_of(const LinkEnd& link) const {
    return link.counts + channel_ * sizeof(Counts);
  }
  // How many messages the peer has yet to release, if `sent` have been sent.
  [[nodiscard]] TUTTI_INLINE uint32_t unreleased(const LinkEnd& link, uint32_t sent) const {
    return sent -
           Machine::template peek<uint32_t>(link.out.credits + Address{channel_} * credit_stride);
  }

  [[nodiscard]] TUTTI_INLINE Port port_for(const Operand& operand) const {
    const Step& step = program_.steps[operand.step];
    const uint32_t width = operand.is_partial ? schedule_.partial_size : call_.element_size;
    Port port{.form = Port::local, .is_wide = width > call_.element_size};
    if (operand.link < 0) return port;

    const Block* const blocks = program_.blocks + step.first_block;
    for (uint32_t index = 0; index < step.blocks; ++index) {
      port.bytes = in_whole_packs(port.bytes) + count_of(step, blocks[index].number) * width;
    }
    // The first tile travels even if it is empty, since it carries the signature.
    if (port.bytes == 0 && tile() > 0) return {.form = Port::absent};
    // Only its two ends can check the count of a pairwise block, so its messages carry that too.
    port.signature = signature_ + (call_.is_pairwise ? length_of(step, blocks[0].number) : 0);

    const LinkEnd& link = program_.links[operand.link];
    const Queues& queues = operand.is_source ? link.in : link.out;
    const Geometry& geometry = schedule_.geometry;
    const size_t count = operand.is_source ? offsetof(Counts, released) : offsetof(Counts, sent);
    port.number = Machine::template load<uint32_t>(counts_of(link) + count) + 1;
    const Address slot =
        Address{channel_ * queue_slots + port.number % queue_slots} * geometry.slot_bytes;
    port.slot = queues.slots + slot;
    port.data = port.slot + header_bytes;
    port.form = Port::plain;
    if (!link.is_proxied && port.bytes <= geometry.max_packed_bytes) {
      port.data += geometry.max_payload_bytes;
      port.form = Port::packets;
    } else if (queues.direct != 0 && port.bytes >= min_direct_bytes) {
      port.data = queues.direct + slot;
    } else if (!operand.is_source && link.withdrawn != 0 && port.bytes >= min_lent_bytes &&
               (step.lent == Place::input ? schedule_.lends_input
                                          : step.lent == Place::output && schedule_.lends_output)) {
      port.data = address_of(step.lent, blocks[0]);
      port.form = Port::lent;
    }
    return port;
  }

  // Reads two fields of a header as one number.
  static TUTTI_INLINE bool read_fields(const Port& port, Field low, Field high, uint64_t& value) {
    const auto first = Machine::template peek<uint64_t>(port.slot + low * sizeof(uint64_t));
    const auto second = Machine::template peek<uint64_t>(port.slot + high * sizeof(uint64_t));
    value = uint32_t(first) | second << 32;
    return first >> 32 == port.number && second >> 32 == port.number;
  }

  // Whether a source's message has come, or a destination has room.
  TUTTI_INLINE Arrival poll(const Operand& operand, Port& port) const {
    if (port.form <= Port::local) return Arrival::there;
    const LinkEnd& link = program_.links[operand.link];
    if (!operand.is_source) {
      return unreleased(link, port.number) <= queue_slots ? Arrival::there : Arrival::missing;
    }
    uint64_t signature = 0, bytes = 0, lent = 0;
    const bool has_signature = read_fields(port, signature_low, signature_high, signature);
    if (!read_fields(port, payload_bytes, payload_bytes, bytes) || !has_signature) {
      return Arrival::missing;
    }
    if (signature != port.signature || uint32_t(bytes) != port.bytes) return Arrival::wrong;
    if (port.form == Port::packets) return Arrival::there;
    if (link.withdrawn != 0 && !read_fields(port, lent_low, lent_high, lent)) {
      return Arrival::missing;
    }
    Machine::acquire(port.slot + sizeof(uint32_t));
    if (lent == 0) return Arrival::there;
    port.data = lent;
    port.form = Port::lent;
    return Machine::acquire(link.withdrawn) == 0 ? Arrival::there : Arrival::missing;
  }

  // A message of another call comes before any that is missing.
  TUTTI_INLINE uint32_t explain(const Operand* operands, Port* ports, uint32_t count,
                                Address status) const {
    uint32_t reason = BlockStatus::ready;
    for (uint32_t index = count; index-- > 0;) {
      const Arrival arrival = poll(operands[index], ports[index]);
      if (arrival == Arrival::there) continue;
      const uint32_t peer = program_.links[operands[index].link].peer << 8;
      reason = peer | BlockStatus::peer;
      if (arrival == Arrival::missing) continue;
      uint64_t sent = 0;
      read_fields(ports[index], signature_low, signature_high, sent);
      sent -= signature_;
      if (!call_.is_pairwise || sent >= plausible_count) return peer | BlockStatus::other_call;
      Machine::post(status + offsetof(BlockStatus, sent_count), sent);
      Machine::post(status + offsetof(BlockStatus, expected_count),
                    ports[index].signature - signature_);
      return peer | BlockStatus::other_count;
    }
    return reason;
  }

  TUTTI_INLINE Outcome run_group(const Group& group, const Cursor& cursor) {
    const Operand* const operands = program_.operands + group.first_operand;
    const uint32_t count = group.operands;
    const size_t room = schedule_.max_ports * sizeof(Port);
    Port* const ports = count <= shared_ports
                            ? shared_.ports
                            : Machine::template array<Port>(
                                  schedule_.ports + machine_.block() * room, schedule_.max_ports);
    Waiter<Machine> waiter(machine_, shared_, launch_);
    const auto lacks = [&](int thread) {
      bool any = false;
      for (uint32_t index = thread; index < count; index += block_threads) {
        any |= poll(operands[index], ports[index]) != Arrival::there;
      }
      return any;
    };
    const auto explain_wait = [&] { return explain(operands, ports, count, waiter.status()); };

    machine_.each_alone([&](int thread) {
      for (uint32_t index = thread; index < count; index += block_threads) {
        ports[index] = port_for(operands[index]);
      }
    });
    Outcome outcome = waiter.wait(cursor, lacks, explain_wait);
    if (outcome != Outcome::done) return outcome;
    machine_.each([&](int thread) { move(group, ports, thread); });
    // A lender that has withdrawn may have changed what was read. The wait then ends only in a
    // stop.
    if (schedule_.lends_output) {
      machine_.each_alone([&](int thread) {
        if (uint32_t(thread) < count) Machine::fence_device();
      });
      outcome = waiter.wait(cursor, lacks, explain_wait);
      if (outcome != Outcome::done) return outcome;
    }
    machine_.each([&](int thread) {
      for (uint32_t index = thread; index < count; index += block_threads) {
        if (ports[index].form > Port::local) hand_over(operands[index], ports[index]);
      }
    });
    return Outcome::done;
  }

  // Each move begins on the thread after the last one of the move before, so that small moves run
  // side by side.
  TUTTI_INLINE void move(const Group& group, const Port* ports, int thread) const {
    uint32_t first = thread * pack_bytes;
    const tutti_op op = call_.dtype == TUTTI_BOOL ? op_for_bools(call_.op) : call_.op;
    for (uint32_t index = 0; index < group.steps; ++index) {
      const Step& step = program_.steps[group.first_step + index];
      const Port* const sources = ports + (step.first_operand - group.first_operand);
      const bool finishes =
          step.sources > 1 && !program_.operands[step.first_operand + step.sources].is_partial;
      const bool scales = call_.factor_form != FactorForm::none && step.from == Place::input;
      Move move{.sources = sources,
                .destinations = sources + step.sources,
                .terms = step.sources,
                .copies = step.destinations,
                .scaled = scales ? step.own_term : -1,
                .op = op,
                .divisor = finishes ? schedule_.divisor : 1,
                .is_factor_real = call_.factor_form == FactorForm::real,
                .factor = call_.factor};
      if (scales && call_.factor_form == FactorForm::address)
        move.factor = load_pieces<Machine>(call_.factor, call_.element_size).low;
      const bool copies = move.terms == 1 && move.scaled < 0;
      bool sends = false;
      for (int at = 0; at < move.copies; ++at) {
        const Port::Form form = move.destinations[at].form;
        sends |= form == Port::plain || form == Port::packets;
      }
      for (uint32_t at = 0; at < step.blocks; ++at) {
        const Block block = program_.blocks[step.first_block + at];
        const uint32_t count = count_of(step, block.number);
        move.bytes = count * call_.element_size;
        const uint32_t wide_bytes = count * schedule_.partial_size;
        const uint32_t span = copies && sources[0].is_wide ? wide_bytes : move.bytes;
        if (first < span) {
          move.from = address_of(step.from, block);
          move.to = address_of(step.to, block);
          if (!copies) {
            combine_as<Machine>(call_.dtype, move, first);
          } else if (sends || (move.to != 0 && move.to != move.from)) {
            copy<Machine>(move, first, span);
          }
        }
        first = (first - in_whole_packs(span)) % block_bytes;
        move.offset += in_whole_packs(move.bytes);
        move.wide_offset += in_whole_packs(wide_bytes);
      }
    }
  }

  // Releases a source's slot, or sends a destination's header.
  TUTTI_INLINE void hand_over(const Operand& operand, const Port& port) const {
    const LinkEnd& link = program_.links[operand.link];
    if (operand.is_source) {
      Machine::store(counts_of(link) + offsetof(Counts, released), port.number);
      return Machine::post(link.in.credits + Address{channel_} * credit_stride, port.number);
    }
    Machine::store(counts_of(link) + offsetof(Counts, sent), port.number);
    // Numbers wrap, so each slot's unused packets are overwritten twice in every round of them.
    if (!link.is_proxied && (port.number << 1 ^ 1U << 31) < 2 * queue_slots) renew_packets(port);
    if (port.form != Port::packets) Machine::fence();
    const Address lent = port.form == Port::lent ? port.data : 0;
    const auto post = [&](Field field, uint64_t value) {
      Machine::post(port.slot + field * sizeof(uint64_t), packet_of(value, port.number));
    };
    post(signature_low, port.signature);
    post(signature_high, port.signature >> 32);
    post(lent_low, lent);
    post(lent_high, lent >> 32);
    post(payload_bytes, port.bytes);
  }

  TUTTI_INLINE void renew_packets(const Port& port) const {
    const Geometry& geometry = schedule_.geometry;
    const Address packets = port.slot + header_bytes + geometry.max_payload_bytes;
    for (Address at = port.form == Port::packets ? in_whole_packs(port.bytes) : 0;
         at < geometry.max_packed_bytes; at += pack_bytes) {
      store_packets<Machine>(packets + 2 * at, port.number, {});
    }
  }

  // A call may end only when the proxy has sent its messages, and the peers have read its loans.
  TUTTI_INLINE Outcome drain(const Cursor& cursor) {
    const auto is_busy = [&](uint32_t index) {
      const LinkEnd& link = program_.links[index];
      if (!link.is_proxied && (link.withdrawn == 0 || !schedule_.lends_output)) return false;
      const Address sent = counts_of(link) + offsetof(Counts, sent);
      return unreleased(link, Machine::template load<uint32_t>(sent)) != 0;
    };
    const uint32_t links = program_.sizes->links;
    return Waiter<Machine>(machine_, shared_, launch_)
        .wait(
            cursor,
            [&](int thread) {
              bool any = false;
              for (uint32_t index = thread; index < links; index += block_threads)
                any |= is_busy(index);
              return any;
            },
            [&]() -> uint32_t {
              for (uint32_t index = 0; index < links; ++index) {
                if (is_busy(index)) return program_.links[index].peer << 8 | BlockStatus::peer;
              }
              return BlockStatus::ready;
            });
  }

  Machine& machine_;
  Shared& shared_;
  const Launch& launch_;
  const Arguments& call_;
  const Schedule& schedule_;
  const ProgramView program_;
  const UnevenBlock* const uneven_;
  const uint64_t signature_;
  uint32_t channel_ = 0;
  uint64_t turn_ = 0;  // Which of the channel's tiles the current group works on.
};

}  // namespace tutti::cuda
