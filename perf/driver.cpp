// Times and checks one operation at each type, operator, root and size.
#include "perf/driver.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <fstream>
#include <future>
#include <memory>
#include <utility>

#include "perf/gpu.hpp"
#include "perf/report.hpp"

namespace tutti::perf {
namespace {

constexpr size_t page = 4096, cache_line = 64;
constexpr double round_seconds = 0.01;
constexpr size_t rounds = 5;

void check(tutti_status status) {
  if (status != TUTTI_OK) throw std::runtime_error(tutti_last_error());
}

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

// Reads a field of /proc/self/status, in bytes.
int64_t memory_usage(const std::string& name) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(name)) return std::stoll(line.substr(name.size())) * 1024;
  }
  return 0;
}

using Buffer = std::unique_ptr<std::byte, void (*)(void*)>;

Buffer allocate(size_t bytes, bool mapped) {
  void* memory = nullptr;
  if (mapped) {
    check(tutti_mem_alloc(bytes, &memory));
  } else if (memory = std::aligned_alloc(page, bytes); memory == nullptr) {
    throw std::runtime_error(fmt::format("cannot allocate a buffer of {} bytes", bytes));
  }
  std::memset(memory, 1, bytes);  // makes every page resident, and this rank's own
  const auto free_mapped = [](void* address) { tutti_mem_free(address); };
  return {static_cast<std::byte*>(memory), mapped ? +free_mapped : std::free};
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

// A rank's input, and its expected output.
struct Data {
  Type type;
  Operator op;
  Pattern input, output;
};

class Driver {
 public:
  Driver(const Operation& operation, const Flags& flags, tutti_comm* comm)
      : operation_(operation),
        flags_(flags),
        comm_(comm),
        rank_(tutti_comm_rank(comm)),
        ranks_(tutti_comm_size(comm)) {
    if (flags.root >= ranks_) {
      throw std::runtime_error(fmt::format("-r {}: the last rank is {}", *flags.root, ranks_ - 1));
    }
    const size_t stride = round_up(flags.sizes.back(), cache_line);
    if (stride > (SIZE_MAX - page) / flags.operations_per_iteration)
      throw std::runtime_error("the buffers are too large");
    buffer_bytes_ = round_up(stride * flags.operations_per_iteration + 1, page);
    in_ = allocate(buffer_bytes_, flags.mapped && flags.gpus == 0);
    out_ = allocate(buffer_bytes_, flags.mapped && flags.gpus == 0);
    if (flags.gpus > 0) use_gpu();
    if (flags.batch || operation.needs_batch) {
      check(tutti_batch_create(comm, &options_.batch));
      batch_.reset(options_.batch);
    }
    if (rank_ == 0) report_.emplace(operation, flags, ranks_);
  }

  // Returns whether every result was right.
  bool run(int64_t memory_before_init) {
    for (const Type& type : flags_.types) {
      for (const Operator& op : flags_.operators) {
        if (!has_meaning(type, op)) continue;
        const Data data = make_data(type, op);
        for (int root = flags_.root.value_or(0); root <= flags_.root.value_or(ranks_ - 1); ++root) {
          for (const size_t size : flags_.sizes) run_row(data, root, size);
        }
      }
    }
    const int64_t buffers = 2 * int64_t(buffer_bytes_) * std::max(flags_.gpus, 1);
    const int64_t extra = memory_usage("VmHWM:") - memory_before_init - buffers;
    const double most = combine(std::max<int64_t>(extra, 0), TUTTI_MAX);
    if (report_) report_->finish(most);
    check(tutti_barrier(comm_, nullptr, nullptr));  // no rank exits before the report is written
    return all_right_;
  }

 private:
  // The host buffers are kept: inputs are generated and results are checked in them.
  void use_gpu() {
    gpu_.emplace(local_rank(comm_));
    options_.memory = TUTTI_MEMORY_CUDA;
    options_.stream = gpu_->stream();
    for (std::byte** buffer : {&gpu_in_, &gpu_out_}) {
      *buffer = gpu_->allocate(buffer_bytes_);
      if (flags_.mapped) check(tutti_mem_register(*buffer, buffer_bytes_, TUTTI_MEMORY_CUDA));
    }
  }

  Data make_data(const Type& type, const Operator& op) const {
    if (!operation_.reduces) {
      return {type, {"none", op.op}, Pattern::arbitrary(type), Pattern::arbitrary(type)};
    }
    return {type, op, Pattern::input(type, op.op, rank_, ranks_),
            Pattern::result(type, op.op, ranks_)};
  }

  void run_row(const Data& data, int root, size_t size) {
    const size_t blocks = operation_.blocked ? ranks_ : 1;
    const CallShape shape{rank_, ranks_, root, size / data.type.bytes / blocks};
    Row row{shape.count * blocks * data.type.bytes, shape.count, data.type, data.op,
            operation_.rooted ? root : -1};
    row.out_of_place = measure(data, shape, row.bytes, false);
    if (operation_.has_in_place) row.in_place = measure(data, shape, row.bytes, true);
    all_right_ = all_right_ && row.wrong() == 0;
    if (report_) report_->add(row);
  }

  Measurement measure(const Data& data, const CallShape& shape, size_t bytes, bool in_place) {
    const Layout layout = operation_.layout(shape);
    const size_t width = data.type.bytes, stride = round_up(bytes, cache_line);
    const auto call_on = [&](std::byte* in, std::byte* out) {
      Call call{comm_, shape, data.type.dtype, data.op.op, in, out};
      if (in_place) {
        call.in = call.out + layout.in_offset * width;
        call.out += layout.out_offset * width;
      }
      for (const Block& block : layout.output) {
        call.counts.push_back(block.count);
        call.outs.push_back(call.out + block.offset * width);
        call.ins.push_back(call.in + block.offset * width);
      }
      return call;
    };
    calls_.clear();
    gpu_calls_.clear();
    used_bytes_ = flags_.operations_per_iteration * stride;
    for (size_t i = 0; i < flags_.operations_per_iteration; ++i) {
      calls_.push_back(call_on(in_.get() + i * stride, out_.get() + i * stride));
      if (gpu_) gpu_calls_.push_back(call_on(gpu_in_ + i * stride, gpu_out_ + i * stride));
    }

    fill(data, layout);
    run_iterations(flags_.warmups);
    Measurement measurement =
        flags_.iterations > 0 ? Measurement{time_iterations(flags_.iterations), flags_.iterations}
                              : time_adaptively();
    for (size_t i = 0; i < flags_.checks; ++i) {
      fill(data, layout);
      run_iterations(1);
      if (gpu_) gpu_->download({out_.get(), used_bytes_}, gpu_out_);
      measurement.wrong = measurement.wrong.value_or(0) + count_wrong(data, layout);
    }
    return measurement;
  }

  // The offset of a call's input in the pattern. The offset changes with each fill, so stale data
  // from an earlier call fails the check. If the operation only copies, it also differs by rank.
  size_t first_element(size_t call, int rank) const {
    return 101 * (fills_ * flags_.operations_per_iteration + call) +
           (operation_.reduces ? 0 : 1237 * size_t(rank));
  }

  void fill(const Data& data, const Layout& layout) {
    ++fills_;
    const size_t width = data.type.bytes;
    for (size_t i = 0; i < calls_.size(); ++i) {
      for (const Block& block : layout.output) {
        data.output.fill_with_wrong({calls_[i].out + block.offset * width, block.count * width},
                                    first_element(i, block.source) + block.source_offset);
      }
      data.input.fill({calls_[i].in, layout.in_count * width}, first_element(i, rank_));
    }
    if (!gpu_) return;
    gpu_->upload(gpu_in_, {in_.get(), used_bytes_});
    gpu_->upload(gpu_out_, {out_.get(), used_bytes_});
    // Without the barrier, this rank's spinning kernel could block a peer's copy.
    check(tutti_barrier(comm_, nullptr, nullptr));
  }

  uint64_t count_wrong(const Data& data, const Layout& layout) const {
    const size_t width = data.type.bytes;
    size_t wrong = 0;
    for (size_t i = 0; i < calls_.size(); ++i) {
      for (const Block& block : layout.output) {
        wrong +=
            data.output.count_wrong({calls_[i].out + block.offset * width, block.count * width},
                                    first_element(i, block.source) + block.source_offset);
      }
    }
    // The sum uses the allreduce under test, so a faulty one must not hide this rank's own errors.
    return std::max<double>(wrong, combine(wrong, TUTTI_SUM));
  }

  // The median of a few rounds, each long enough to hide the clock and the barrier before it.
  Measurement time_adaptively() {
    size_t iterations = 1;
    std::array<double, rounds> seconds{};
    while ((seconds[0] = time_iterations(iterations)) * iterations < round_seconds) {
      iterations =
          std::clamp<double>(1.2 * round_seconds / seconds[0], iterations + 1, 100 * iterations);
    }
    for (double& round : std::span(seconds).subspan(1)) round = time_iterations(iterations);
    std::ranges::sort(seconds);
    return {seconds[rounds / 2], rounds * iterations};
  }

  // Returns the seconds per iteration. It is the mean over the ranks, so all ranks get the same
  // value.
  double time_iterations(size_t iterations) {
    check(tutti_barrier(comm_, nullptr, nullptr));
    const auto start = std::chrono::steady_clock::now();
    run_iterations(iterations);
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    return combine(elapsed.count() / iterations, TUTTI_AVG);
  }

  void run_iterations(size_t iterations) {
    for (size_t i = 0; i < iterations; ++i) run_iteration();
    if (!gpu_) return;
    gpu_->synchronize();
    check(tutti_comm_status(comm_));
  }

  void run_iteration() {
    tutti_work* work = nullptr;
    tutti_work** handle = flags_.async ? &work : nullptr;
    const std::vector<Call>& calls = gpu_ ? gpu_calls_ : calls_;
    for (const Call& call : calls) {
      if (batch_) {
        check(operation_.call(call, &options_, nullptr));
        if (flags_.batch && &call != &calls.back()) continue;
        check(tutti_batch_post(batch_.get(), handle));
      } else {
        check(operation_.call(call, gpu_ ? &options_ : nullptr, handle));
      }
      if (flags_.async) {
        const tutti_status status = tutti_work_wait(work);
        tutti_work_release(work);
        check(status);
      }
    }
  }

  double combine(double value, tutti_op op) const {
    check(tutti_allreduce(comm_, &value, &value, 1, TUTTI_FLOAT64, op, nullptr, nullptr));
    return value;
  }

  const Operation& operation_;
  const Flags& flags_;
  tutti_comm* const comm_;
  const int rank_, ranks_;
  size_t buffer_bytes_ = 0, used_bytes_ = 0;
  Buffer in_{nullptr, std::free}, out_{nullptr, std::free};
  std::optional<Gpu> gpu_;
  std::byte *gpu_in_ = nullptr, *gpu_out_ = nullptr;
  std::unique_ptr<tutti_batch, decltype(&tutti_batch_destroy)> batch_{nullptr, tutti_batch_destroy};
  tutti_options options_{.struct_size = sizeof(tutti_options)};
  std::optional<Report> report_;         // on rank 0
  std::vector<Call> calls_, gpu_calls_;  // the calls of one iteration
  size_t fills_ = 0;
  bool all_right_ = true;
};

// Destroys the communicator, and gives the status to exit with.
int run_rank(const Operation& operation, const Flags& flags, tutti_comm* comm, int64_t memory) {
  try {
    const bool right = Driver(operation, flags, comm).run(memory);
    check(tutti_comm_destroy(std::exchange(comm, nullptr)));
    return right ? 0 : 1;
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}_perf: {}\n", operation.name, error.what());
    if (comm != nullptr) {
      tutti_comm_abort(comm, error.what());
      tutti_comm_destroy(comm);
    }
    return 1;
  }
}

int run_threads(const Operation& operation, const Flags& flags, int64_t memory) {
  std::vector<tutti_comm*> comms(flags.gpus);
  check(tutti_comm_init_all(nullptr, flags.gpus, comms.data()));
  std::vector<std::future<int>> ranks(comms.size());
  std::ranges::transform(comms, ranks.begin(), [&](tutti_comm* comm) {
    return std::async(std::launch::async,
                      [&, comm] { return run_rank(operation, flags, comm, memory); });
  });
  int status = 0;
  for (std::future<int>& rank : ranks) status |= rank.get();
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
    if (flags.gpus <= 1) return run_rank(operation, flags, comm, memory_before_init);
    const bool alone = tutti_comm_size(comm) == 1;
    check(tutti_comm_destroy(comm));
    if (!alone) throw std::runtime_error("-g above 1 runs threads; with a launcher, give -g 1");
    return run_threads(operation, flags, memory_before_init);
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}_perf: {}\n", operation_name, error.what());
    return 1;
  }
}

}  // namespace tutti::perf
