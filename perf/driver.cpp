// Times and checks one operation at each type, operator, root and size.
#include "perf/driver.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <future>

#include "perf/rank.hpp"
#include "perf/report.hpp"

namespace tutti::perf {
namespace {

constexpr double round_seconds = 0.01;
constexpr size_t rounds = 5;

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

int64_t memory_usage(const std::string& name) {
  return read_memory_field("/proc/self/status", name);
}

// The ranks of one thread. Each step is taken on all of them before the next, as in nccl-tests.
class Driver {
 public:
  Driver(const Operation& operation, const Flags& flags, const Job& job, int thread)
      : operation_(operation),
        flags_(flags),
        comms_(share_of(thread, job.worlds())),
        size_(tutti_comm_size(job.groups()[0])),
        last_root_(job.smallest_group() - 1) {
    if (flags.root > last_root_) {
      throw std::runtime_error(fmt::format("-r {}: the last rank is {}", *flags.root, last_root_));
    }
    for (size_t i = 0; i < comms_.size(); ++i) {
      ranks_.emplace_back(operation, flags, share_of(thread, job.groups())[i],
                          job.places()[tutti_comm_rank(comms_[i])].device);
    }
    if (tutti_comm_rank(comms_[0]) == 0) report_.emplace(operation, flags, job);
  }

  // Returns whether every result was right, and the bandwidth high enough.
  bool run(int64_t memory_before_init) {
    for (const Type& type : flags_.types) {
      for (const Operator& op : flags_.operators) {
        if (!has_meaning(type, op)) continue;
        for (Rank& rank : ranks_) rank.choose_data(type, op);
        for (int root = flags_.root.value_or(0); root <= flags_.root.value_or(last_root_); ++root) {
          for (size_t cycle = 0; flags_.cycles == 0 || cycle < flags_.cycles; ++cycle) {
            for (const size_t size : flags_.sizes) run_row(type, op, root, size);
          }
        }
      }
    }
    const int64_t buffers = 2 * int64_t(ranks_[0].buffer_bytes()) * flags_.ranks_in_process();
    const int64_t extra = memory_usage("VmHWM:") - memory_before_init - buffers;
    const double most = combine(std::max<int64_t>(extra, 0), TUTTI_MAX);
    if (report_) report_->finish(most);
    // No rank exits before the report is written, since it needs rank 0's verdict.
    const bool too_slow = combine(report_ && !report_->is_fast_enough(), TUTTI_MAX) > 0;
    return all_right_ && !too_slow;
  }

 private:
  std::span<tutti_comm* const> share_of(int thread, std::span<tutti_comm* const> comms) const {
    const size_t each = comms.size() / flags_.threads;
    return comms.subspan(thread * each, each);
  }

  void run_row(const Type& type, const Operator& op, int root, size_t size) {
    const size_t blocks = operation_.blocked ? size_ : 1, count = size / type.bytes / blocks;
    Row row{count * blocks * type.bytes, count, type,
            operation_.reduces ? op : Operator{"none", op.op}, operation_.rooted ? root : -1};
    row.out_of_place = measure(row, root, false);
    if (operation_.has_in_place) row.in_place = measure(row, root, true);
    all_right_ = all_right_ && row.wrong() == 0;
    if (report_) report_->add(row);
  }

  Measurement measure(const Row& row, int root, bool in_place) {
    for (Rank& rank : ranks_) rank.prepare(root, row.count, row.bytes, in_place);
    fill();
    post(flags_.warmups);
    drain();
    Measurement measurement = flags_.iterations > 0 ? time(flags_.iterations) : time_adaptively();
    if (flags_.checks == 0) return measurement;

    // Under -G all checks replay one graph, which is older than their inputs.
    const std::vector<Graph> graphs = capture(1);
    for (size_t i = 0; i < flags_.checks; ++i) {
      fill();
      graphs.empty() ? post(1) : replay(graphs, 1);
      drain();
      measurement.wrong = measurement.wrong.value_or(0) + count_wrong();
    }
    return measurement;
  }

  void fill() {
    for (Rank& rank : ranks_) rank.fill();
    // Without the barrier, this rank's spinning kernel could block a peer's copy.
    if (flags_.gpus > 0) barrier();
  }

  uint64_t count_wrong() {
    size_t wrong = 0;
    for (Rank& rank : ranks_) wrong += rank.count_wrong();
    // The sum uses the allreduce under test, so a faulty one must not hide this rank's own errors.
    return std::max<double>(wrong, combine(wrong, TUTTI_SUM));
  }

  // The median of a few rounds, each long enough to hide the clock and the barrier before it.
  Measurement time_adaptively() {
    size_t iterations = 1;
    Measurement first = time(iterations);
    while (first.seconds * first.iterations < round_seconds) {
      const double growth = 1.2 * round_seconds / (first.seconds * first.iterations);
      iterations = std::clamp<double>(growth * iterations, iterations + 1, 100 * iterations);
      first = time(iterations);
    }
    std::array<Measurement, rounds> all{first};
    for (Measurement& round : std::span(all).subspan(1)) round = time(iterations);
    std::ranges::sort(all, {}, &Measurement::seconds);
    all[rounds / 2].iterations *= rounds;
    return all[rounds / 2];
  }

  Measurement time(size_t iterations) {
    const std::vector<Graph> graphs = capture(iterations);
    const size_t timed = iterations * std::max<size_t>(flags_.replays, 1);
    barrier();
    untimed_ = {};
    const auto start = Clock::now();
    graphs.empty() ? post(iterations) : replay(graphs, flags_.replays);
    const auto posted = flags_.cpu_time ? Clock::now() : start;
    drain();
    const Seconds elapsed = Clock::now() - start - untimed_, on_cpu = posted - start - untimed_;
    return {average(elapsed.count() / timed), flags_.cpu_time ? average(on_cpu.count() / timed) : 0,
            timed};
  }

  // All threads of all processes get the same value, and so choose the same number of iterations.
  double average(double seconds) const {
    constexpr std::array operators{TUTTI_MAX, TUTTI_AVG, TUTTI_MIN, TUTTI_MAX};
    const bool counts = flags_.average != Average::rank_0 || tutti_comm_rank(comms_[0]) == 0;
    return combine(counts ? seconds : 0, operators.at(int(flags_.average)));
  }

  void post(size_t iterations) {
    for (size_t i = 0; i < iterations; ++i) {
      for (size_t call = 0; call < flags_.operations_per_iteration; ++call) {
        for (Rank& rank : ranks_) rank.post(call);
        if (flags_.async) {
          for (Rank& rank : ranks_) rank.wait();
        }
        if (flags_.blocking != Blocking::nothing) block_after(call);
      }
    }
  }

  void block_after(size_t call) {
    // A batch starts only with its last call.
    if (flags_.batch && call + 1 < flags_.operations_per_iteration) return;
    drain();
    if (flags_.blocking == Blocking::wait) return;
    const auto start = Clock::now();
    barrier();
    if (flags_.blocking == Blocking::wait_and_untimed_barrier) untimed_ += Clock::now() - start;
  }

  // Gives a graph for each rank, or none without -G.
  std::vector<Graph> capture(size_t iterations) {
    std::vector<Graph> graphs;
    if (flags_.replays == 0) return graphs;
    for (const Rank& rank : ranks_) rank.gpu().begin_capture();
    post(iterations);
    for (const Rank& rank : ranks_) graphs.push_back(rank.gpu().end_capture());
    for (size_t i = 0; i < graphs.size(); ++i) ranks_[i].gpu().instantiate(graphs[i]);
    return graphs;
  }

  void replay(std::span<const Graph> graphs, size_t times) const {
    for (size_t turn = 0; turn < times; ++turn) {
      for (size_t i = 0; i < graphs.size(); ++i) ranks_[i].gpu().launch(graphs[i]);
    }
  }

  void drain() const {
    for (const Rank& rank : ranks_) rank.drain();
  }

  // Makes a call on host memory for each rank. Only the last may block.
  void on_host(const auto& call) const {
    std::vector<tutti_work*> works(comms_.size() - 1);
    for (size_t i = 0; i < works.size(); ++i) check(call(i, &works[i]));
    tutti_status status = call(works.size(), nullptr);
    for (tutti_work* work : works) {
      if (const tutti_status its = tutti_work_wait(work); its != TUTTI_OK) status = its;
      tutti_work_release(work);
    }
    check(status);
  }

  void barrier() const {
    on_host([&](size_t i, tutti_work** work) { return tutti_barrier(comms_[i], nullptr, work); });
  }

  // Combines one value of each thread.
  double combine(double value, tutti_op op) const {
    std::vector<double> values(comms_.size(), op == TUTTI_SUM ? 0 : value);
    values[0] = value;
    on_host([&](size_t i, tutti_work** work) {
      return tutti_allreduce(comms_[i], &values[i], &values[i], 1, TUTTI_FLOAT64, op, nullptr,
                             work);
    });
    return values[0];
  }

  const Operation& operation_;
  const Flags& flags_;
  const std::span<tutti_comm* const> comms_;  // of the whole job
  const int size_;                            // of this process's group
  const int last_root_;                       // that every group has
  Clock::duration untimed_{};
  std::vector<Rank> ranks_;
  std::optional<Report> report_;  // on rank 0's thread
  bool all_right_ = true;
};

// Runs `work`. After an exception, it prints the text and makes the other ranks fail too.
bool attempt(const Flags& flags, const Job& job, const std::function<bool()>& work) {
  try {
    return work();
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}: {}\n", flags.program, error.what());
    job.abort(error.what());
    return false;
  }
}

bool run_threads(const Operation& operation, const Flags& flags, const Job& job, int64_t memory) {
  std::vector<std::future<bool>> threads;
  threads.reserve(flags.threads);
  for (int i = 0; i < flags.threads; ++i) {
    // The first runs on this thread.
    threads.push_back(std::async(i == 0 ? std::launch::deferred : std::launch::async, [&, i] {
      return attempt(flags, job, [&] { return Driver(operation, flags, job, i).run(memory); });
    }));
  }
  bool passed = true;
  for (std::future<bool>& thread : threads) passed = thread.get() && passed;
  return passed;
}

}  // namespace

int run(const char* operation_name, int argc, char** argv) {
  const Operation& operation = find_operation(operation_name);
  std::variant<Flags, int> parsed = parse_flags(operation, argc, argv);
  if (const int* status = std::get_if<int>(&parsed)) return *status;
  auto& flags = std::get<Flags>(parsed);
  const int64_t memory_before_init = memory_usage("VmRSS:");
  Job job;
  const bool passed = attempt(flags, job, [&] {
    job.join(flags);
    if (!run_threads(operation, flags, job, memory_before_init)) return false;
    check(job.leave());
    return true;
  });
  job.leave();  // after a failure, which has been reported
  return passed ? 0 : 1;
}

}  // namespace tutti::perf
