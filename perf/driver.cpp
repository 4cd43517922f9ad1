// Times and checks one operation at each type, operator, root and size.
#include "perf/driver.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <fstream>
#include <future>
#include <utility>

#include "perf/rank.hpp"
#include "perf/report.hpp"

namespace tutti::perf {
namespace {

constexpr double round_seconds = 0.01;
constexpr size_t rounds = 5;

// Reads a field of /proc/self/status, in bytes.
int64_t memory_usage(const std::string& name) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(name)) return std::stoll(line.substr(name.size())) * 1024;
  }
  return 0;
}

// Counts the lower ranks that have this host's name.
int local_rank(tutti_comm* comm) {
  using Name = std::array<char, 256>;
  std::vector<Name> names(tutti_comm_size(comm));
  Name own{};
  gethostname(own.data(), own.size() - 1);
  check(tutti_allgather(comm, &own, names.data(), sizeof own, TUTTI_UINT8, nullptr, nullptr));
  return std::count(names.begin(), names.begin() + tutti_comm_rank(comm), own);
}

// The ranks of one thread. Each step is taken on all of them before the next, as in nccl-tests.
class Driver {
 public:
  Driver(const Operation& operation, const Flags& flags, std::span<tutti_comm* const> comms)
      : operation_(operation), flags_(flags), comms_(comms), size_(tutti_comm_size(comms[0])) {
    if (flags.root >= size_) {
      throw std::runtime_error(fmt::format("-r {}: the last rank is {}", *flags.root, size_ - 1));
    }
    const bool is_launched = flags.gpus > 0 && flags.ranks_in_process() == 1;
    for (tutti_comm* comm : comms) {
      ranks_.emplace_back(operation, flags, comm,
                          is_launched ? local_rank(comm) : tutti_comm_rank(comm));
    }
    if (tutti_comm_rank(comms[0]) == 0) report_.emplace(operation, flags, size_);
  }

  // Returns whether every result was right.
  bool run(int64_t memory_before_init) {
    for (const Type& type : flags_.types) {
      for (const Operator& op : flags_.operators) {
        if (!has_meaning(type, op)) continue;
        for (Rank& rank : ranks_) rank.choose_data(type, op);
        for (int root = flags_.root.value_or(0); root <= flags_.root.value_or(size_ - 1); ++root) {
          for (const size_t size : flags_.sizes) run_row(type, op, root, size);
        }
      }
    }
    const int64_t buffers = 2 * int64_t(ranks_[0].buffer_bytes()) * flags_.ranks_in_process();
    const int64_t extra = memory_usage("VmHWM:") - memory_before_init - buffers;
    const double most = combine(std::max<int64_t>(extra, 0), TUTTI_MAX);
    if (report_) report_->finish(most);
    barrier();  // no rank exits before the report is written
    return all_right_;
  }

 private:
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
    std::array<double, rounds> seconds{first.seconds};
    for (double& round : std::span(seconds).subspan(1)) round = time(iterations).seconds;
    std::ranges::sort(seconds);
    return {seconds[rounds / 2], rounds * first.iterations};
  }

  // The time is the mean over the threads of all processes, so all of them get the same value.
  Measurement time(size_t iterations) {
    const std::vector<Graph> graphs = capture(iterations);
    const size_t timed = iterations * std::max<size_t>(flags_.replays, 1);
    barrier();
    const auto start = std::chrono::steady_clock::now();
    graphs.empty() ? post(iterations) : replay(graphs, flags_.replays);
    drain();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    return {combine(elapsed.count() / timed, TUTTI_AVG), timed};
  }

  void post(size_t iterations) {
    for (size_t i = 0; i < iterations; ++i) {
      for (size_t call = 0; call < flags_.operations_per_iteration; ++call) {
        for (Rank& rank : ranks_) rank.post(call);
        if (!flags_.async) continue;
        for (Rank& rank : ranks_) rank.wait();
      }
    }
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
  const std::span<tutti_comm* const> comms_;
  const int size_;
  std::vector<Rank> ranks_;
  std::optional<Report> report_;  // on rank 0's thread
  bool all_right_ = true;
};

// Destroys the communicators, and gives the status to exit with.
int run_thread(const Operation& operation, const Flags& flags, std::span<tutti_comm*> comms,
               int64_t memory) {
  try {
    const bool right = Driver(operation, flags, comms).run(memory);
    for (tutti_comm*& comm : comms) check(tutti_comm_destroy(std::exchange(comm, nullptr)));
    return right ? 0 : 1;
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}_perf: {}\n", operation.name, error.what());
    for (tutti_comm* comm : comms) {
      if (comm != nullptr) tutti_comm_abort(comm, error.what());
    }
    for (tutti_comm* comm : comms) {
      if (comm != nullptr) tutti_comm_destroy(comm);
    }
    return 1;
  }
}

int run_threads(const Operation& operation, const Flags& flags, int64_t memory) {
  std::vector<tutti_comm*> comms(flags.ranks_in_process());
  check(tutti_comm_init_all(nullptr, comms.size(), comms.data()));
  const size_t each = comms.size() / flags.threads;
  std::vector<std::future<int>> threads;
  for (size_t first = 0; first < comms.size(); first += each) {
    threads.push_back(std::async(std::launch::async, [&, first] {
      return run_thread(operation, flags, std::span(comms).subspan(first, each), memory);
    }));
  }
  int status = 0;
  for (std::future<int>& thread : threads) status |= thread.get();
  return status;
}

}  // namespace

int run(const char* operation_name, int argc, char** argv) {
  try {
    const Operation& operation = find_operation(operation_name);
    const std::variant<Flags, int> parsed = parse_flags(operation, argc, argv);
    if (const int* status = std::get_if<int>(&parsed)) return *status;
    const auto& flags = std::get<Flags>(parsed);
    const int64_t memory_before_init = memory_usage("VmRSS:");
    tutti_comm* comm = nullptr;
    check(tutti_comm_init(nullptr, &comm));
    if (flags.ranks_in_process() == 1)
      return run_thread(operation, flags, {&comm, 1}, memory_before_init);
    const bool alone = tutti_comm_size(comm) == 1;
    check(tutti_comm_destroy(comm));
    if (!alone)
      throw std::runtime_error(
          "-g or -t above 1 runs all ranks in one process; with a launcher, give -g 1");
    return run_threads(operation, flags, memory_before_init);
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}_perf: {}\n", operation_name, error.what());
    return 1;
  }
}

}  // namespace tutti::perf
