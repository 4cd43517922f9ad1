// The command line and the variables that all the perf programs share.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "perf/elements.hpp"
#include "perf/operations.hpp"

namespace tutti::perf {

// The values of -a: whose time is reported.
enum class Average { rank_0, mean, least, most };
// The values of -z: what follows each call. The last leaves its barrier out of the time.
enum class Blocking { nothing, wait_and_barrier, wait, wait_and_untimed_barrier };

struct Flags {
  std::string program;  // the name that the user typed
  std::vector<std::string> arguments;
  size_t min_bytes = 0, max_bytes = 0, step_bytes = 0, step_factor = 1;
  std::vector<size_t> sizes;
  std::vector<Type> types;
  std::vector<Operator> operators;
  std::optional<int> root;  // if empty, every rank is the root once
  size_t iterations = 0;    // 0: as many as a stable time needs
  size_t warmups = 2;
  size_t checks = 1;
  size_t cycles = 1;  // over the sizes; 0: without end
  size_t operations_per_iteration = 1;
  size_t aggregated = 1;  // divides the time of an iteration: -m reports that of one operation
  size_t replays = 0;     // of a CUDA graph with all the iterations; 0: the calls are plain
  size_t unalign = 0;     // elements by which each buffer is shifted
  int threads = 1;
  int gpus = 0;     // GPUs of each thread, each with one rank; 0: one rank, with host memory
  int timeout = 0;  // seconds; 0: the setting's
  Average average = Average::mean;
  Blocking blocking = Blocking::nothing;
  bool batch = false;
  bool async = false;
  bool mapped = false;
  bool cpu_time = false;
  bool timestamps = false;
  std::string json, nccl_json;

  std::function<int(int)> group_of_process = [](int) { return 0; };
  std::optional<int> first_gpu;
  std::optional<double> min_bandwidth;
  // One for each flag that has no effect and leaves the figures' meaning alone. Rank 0 prints them.
  std::vector<std::string> notices;

  int ranks_in_process() const { return threads * std::max(gpus, 1); }
};

// Returns the flags, or the exit status once help or an error has been printed.
std::variant<Flags, int> parse_flags(const Operation& operation, int argc, char** argv);

}  // namespace tutti::perf
