// The kernel of a collective: it numbers and signs the call, runs its program or the proxy's
// orders, and reports the end. All kernels are written against a `Machine`, which is one block of
// threads and its view of memory, so that the tests can run them on the host:
//
//   block(), blocks()        its place in the grid
//   each(f), any(f)          f(thread) on every thread, then a barrier; whether any gave true
//   each_alone(f)            the same with no barrier, so only that thread may use what it writes
//   load<T>(a), store(a, x)  plain accesses, naturally aligned
//   array<T>(a, n)           a pointer to n objects, for plain accesses
//   peek<T>(a), post(a, x)   a relaxed load and store, at the scope of the system
//   peek_pack(a)             two such loads of 8 bytes, as a Pack; `post` takes a Pack too
//   acquire(a)               an acquiring load of 4 bytes, at that scope
//   fence(), fence_device()  a full fence at the scope of the system, or of the device
//   add(a, x)                an atomic addition to 4 bytes of device memory; gives the old value
//   pause()                  in a spin
#pragma once

#include "transports/cuda_ipc/interpreter.hpp"

namespace tutti::cuda {

template <class Machine>
class Kernel {
 public:
  TUTTI_INLINE Kernel(Machine& machine, Shared& shared, const Launch& launch)
      : machine_(machine), shared_(shared), launch_(launch), call_(launch.arguments) {}

  // After a failure a launch only poisons its outputs, so that the stream drains.
  TUTTI_INLINE void run() {
    const void* program = nullptr;
    machine_.each([&](int thread) {
      if (thread == 0) begin();
      program = fetch(shared_.program, thread, launch_.program);
      uneven_ = static_cast<const UnevenBlock*>(fetch(shared_.blocks, thread, launch_.blocks));
    });
    if (shared_.has_ended) return;
    Cursor cursor = shared_.cursor;
    const Outcome outcome = shared_.has_failed ? Outcome::stopped : execute(program, cursor);
    machine_.each([&](int thread) {
      if (thread == 0) shared_.exits = leave(outcome, cursor);
    });
    const uint32_t exits = shared_.exits;
    if (exits % one_yielded < machine_.blocks()) return;
    if (exits >= one_stopped || exits < one_yielded) return end(exits >= one_stopped, cursor.order);
    machine_.each([&](int thread) {
      if (thread == 0) yield();
    });
  }

 private:
  // State::exits has a count of blocks in each of three fields.
  static constexpr uint32_t one_yielded = 1 << 10;
  static constexpr uint32_t one_stopped = 1 << 20;

  [[nodiscard]] TUTTI_INLINE State& state() const {
    return *Machine::template array<State>(launch_.state, 1);
  }
  template <class T>
  TUTTI_INLINE void post(size_t field, T value) const {
    Machine::post(launch_.control + field, value);
  }
  [[nodiscard]] TUTTI_INLINE uint64_t progress() const {
    return (uint64_t{shared_.calls.runs} << runs_shift) + 2 * shared_.calls.count;
  }

  // Shared memory is much nearer than the arguments or pinned memory. A barrier must follow.
  template <size_t Words>
  static TUTTI_INLINE const void* fetch(uint64_t (&copy)[Words], int thread, const void* from,
                                        uint64_t bytes) {
    if (bytes > sizeof copy) return from;
    for (uint32_t at = thread; at * sizeof copy[0] < bytes; at += block_threads) {
      const uint64_t word = static_cast<const uint64_t*>(from)[at];
      memcpy(&copy[at], &word, sizeof word);
    }
    return copy;
  }
  template <size_t Words, uint32_t Capacity>
  static TUTTI_INLINE const void* fetch(uint64_t (&copy)[Words], int thread,
                                        const Attachment<Capacity>& from) {
    return fetch(
        copy, thread,
        from.elsewhere == 0 ? from.here : Machine::template array<char>(from.elsewhere, from.bytes),
        from.bytes);
  }

  TUTTI_INLINE void begin() {
    const State& before = state();
    State::Calls calls = before.calls;
    shared_.has_failed = before.failed != 0;
    shared_.has_ended = launch_.resumes && before.has_yielded == 0;
    shared_.cursor =
        launch_.resumes ? before.cursors[machine_.block()] : Cursor{0, machine_.block()};
    const bool starts_run = calls.count == 0 || calls.latest_hash != call_.hash;
    if (starts_run) {
      calls.chain =
          (calls.chain ^ calls.chain >> 29 ^ call_.hash) * 0xd6e8feb86659fd93 + calls.count;
      calls.latest_hash = call_.hash;
      ++calls.runs;
    }
    ++calls.count;
    shared_.calls = calls;
    if (machine_.block() != 0 || launch_.resumes) return;

    if (starts_run) {
      const size_t entry = offsetof(Control, log) + calls.runs % logged_runs * sizeof(LoggedRun);
      const uint64_t words[] = {calls.count, calls.chain, call_.call[0], call_.call[1],
                                call_.call[2]};
      uint64_t check = uint16_t(calls.runs) + 1;
      TUTTI_UNROLL
      for (size_t index = 0; index < sizeof words / sizeof check; ++index) {
        post(entry + index * sizeof check, words[index]);
        check += words[index];
      }
      post(entry + offsetof(LoggedRun, check), check);
    }
    post(offsetof(Control, progress), progress() - 1);
    if (launch_.request == 0 || shared_.has_failed) return;
    Machine::fence();
    post(offsetof(Control, request), packet_of(calls.count, launch_.request));
  }

  // A launch that is not served is like one that is given its own schedule, and no further order.
  TUTTI_INLINE Outcome execute(const void* program, Cursor& cursor) {
    const bool is_served = launch_.request != 0;
    const Order& order = shared_.order;
    // A block that resumes may be an order ahead of the others.
    for (uint32_t number = launch_.resumes ? cursor.order : shared_.calls.orders + 1;; ++number) {
      if (is_served) {
        if (cursor.order != number) cursor = {number, machine_.block()};
        const Outcome outcome = take_order(cursor, program);
        if (outcome != Outcome::done || order.kind >= Order::Kind::succeed) return outcome;
      }
      if (is_served && order.kind == Order::Kind::clear) {
        machine_.each([&](int thread) {
          fill<Machine>(order.memory, order.bytes, false, machine_.block() * block_threads + thread,
                        machine_.blocks() * block_threads);
        });
      } else {
        const uint64_t own = shared_.calls.chain + shared_.calls.count * 0x9e3779b97f4a7c15;
        const Outcome outcome =
            Interpreter<Machine>(machine_, shared_, launch_,
                                 is_served ? order.schedule : launch_.schedule, program, uneven_,
                                 is_served && order.signature != 0 ? order.signature : own)
                .run(cursor);
        if (!is_served || outcome == Outcome::yielded || outcome == Outcome::stopped)
          return outcome;
      }
      machine_.each([&](int thread) {
        if (thread == 0) finish_order(cursor);
      });
    }
  }

  TUTTI_INLINE Outcome take_order(const Cursor& cursor, const void*& program) {
    const Address orders = launch_.control + offsetof(Control, orders);
    const Outcome outcome =
        Waiter<Machine>(machine_, shared_, launch_)
            .wait(
                cursor,
                [&](int thread) { return thread == 0 && Machine::acquire(orders) != cursor.order; },
                [] { return uint32_t{BlockStatus::order}; });
    if (outcome != Outcome::done) return outcome;
    const Order& order = shared_.order;
    machine_.each([&](int thread) {
      if (thread != 0) return;
      shared_.order =
          *Machine::template array<Order>(launch_.control + offsetof(Control, order), 1);
    });
    if (order.kind != Order::Kind::run) return outcome;
    machine_.each([&](int thread) {
      program = fetch(shared_.program, thread,
                      Machine::template array<char>(order.memory, order.bytes), order.bytes);
    });
    return outcome;
  }

  TUTTI_INLINE void finish_order(const Cursor& cursor) {
    const Address arrivals = launch_.state + offsetof(State, arrivals);
    Waiter<Machine>(machine_, shared_, launch_).report(cursor, BlockStatus::none);
    if (Machine::add(arrivals, 1) + 1 < machine_.blocks()) return;
    Machine::post(arrivals, uint32_t{0});
    Machine::fence();
    post(offsetof(Control, orders_done), cursor.order);
  }

  // Returns State::exits with this block counted. The first fence puts the block's work before its
  // count, and the second puts the other blocks' work before all that the last one does next.
  TUTTI_INLINE uint32_t leave(Outcome outcome, const Cursor& cursor) {
    if (launch_.takes_turns) {
      state().cursors[machine_.block()] = cursor;
      if (outcome == Outcome::done) {
        Waiter<Machine>(machine_, shared_, launch_).report(cursor, BlockStatus::none);
      }
    }
    const uint32_t own = 1 + (outcome == Outcome::yielded ? one_yielded : 0) +
                         (outcome == Outcome::stopped ? one_stopped : 0);
    if (machine_.blocks() == 1) return own;
    const Address exits = launch_.state + offsetof(State, exits);
    Machine::fence_device();
    const uint32_t all = Machine::add(exits, own) + own;
    if (all % one_yielded < machine_.blocks()) return all;
    Machine::post(exits, uint32_t{0});
    Machine::fence_device();
    return all;
  }

  // The host sets `stop` and then `go`, and this does the reverse, so `go` ends up set.
  TUTTI_INLINE void yield() {
    state().has_yielded = 1;

    post(offsetof(Control, go), uint32_t{0});
    Machine::fence();
    if (Machine::acquire(launch_.control + offsetof(Control, stop)) != 0) {
      post(offsetof(Control, go), uint32_t{1});
    }
    post(offsetof(Control, yields), ++state().yields);
  }

  // Setting State::failed withdraws what was lent, and so comes before the outputs change.
  TUTTI_INLINE void end(bool has_failed, uint32_t order) {
    const bool has_order = launch_.request != 0 && !has_failed;
    const bool poisons = has_failed || (has_order && shared_.order.kind == Order::Kind::fail);
    const Address mask = has_order ? shared_.order.memory : 0;
    if (has_failed) {
      machine_.each([&](int thread) {
        if (thread != 0) return;
        Machine::post(launch_.state + offsetof(State, failed), uint32_t{1});
        Machine::fence();
      });
    }
    if (poisons || mask != 0 || call_.mask != 0) {
      machine_.each([&](int thread) { write_outcome(thread, has_failed, poisons, mask); });
    }
    machine_.each_alone([&](int thread) {
      if (thread != 0) return;
      State::Calls calls = shared_.calls;
      if (has_order) calls.orders = order;
      state().calls = calls;
      if (launch_.resumes) state().has_yielded = 0;
      if (launch_.has_handle || launch_.takes_turns || has_failed) Machine::fence();
      post(offsetof(Control, progress), progress());
      if (launch_.ticket == 0) return;
      post(has_failed ? offsetof(Control, failed) : offsetof(Control, succeeded), launch_.ticket);
    });
  }

  // Writes the caller's mask, and poisons the outputs or clears the blocks of the lost ranks.
  TUTTI_INLINE void write_outcome(int thread, bool has_failed, bool poisons, Address mask) const {
    const auto took_part = [&](uint32_t rank) {
      return mask == 0 ? 1 : Machine::template load<int32_t>(mask + rank * sizeof(int32_t));
    };
    for (uint32_t rank = thread; call_.mask != 0 && rank < call_.ranks; rank += block_threads) {
      Machine::store(call_.mask + rank * sizeof(int32_t), has_failed ? -1 : took_part(rank));
    }
    const uint32_t blocks = call_.is_uneven || call_.many_out ? call_.ranks : 1;
    for (uint32_t block = 0; block < blocks && (poisons || call_.many_out); ++block) {
      const uint64_t bytes =
          (call_.is_uneven ? uneven_[block].out_count : call_.count) * call_.element_size;
      const Address start = call_.is_uneven ? uneven_[block].out : call_.out;
      if (start == 0 || int32_t(block) == call_.spared_block) continue;
      if (!poisons && took_part(block) != 0) continue;
      fill<Machine>(start + (call_.is_uneven ? 0 : block * bytes), bytes, poisons, thread,
                    block_threads);
    }
  }

  Machine& machine_;
  Shared& shared_;
  const Launch& launch_;
  const Arguments& call_;
  const UnevenBlock* uneven_ = nullptr;
};

template <class Machine>
TUTTI_INLINE void probe(const ProbeLaunch& launch) {
  Machine::post(launch.word, launch.value);
  Machine::fence();
  Machine::post(launch.answers, Pack{Machine::template peek<uint64_t>(launch.stamp),
                                     Machine::template peek<uint64_t>(launch.word)});
}

}  // namespace tutti::cuda
