// The command line that all the perf programs share.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "perf/elements.hpp"
#include "perf/operations.hpp"

namespace tutti::perf {

struct Flags {
  std::vector<size_t> sizes;
  std::vector<Type> types;
  std::vector<Operator> operators;
  std::optional<int> root;  // if empty, every rank is the root once
  size_t iterations = 0;    // 0: as many as a stable time needs
  size_t warmups = 2;
  size_t checks = 1;
  size_t operations_per_iteration = 1;
  size_t replays = 0;  // of a CUDA graph with all the iterations; 0: the calls are plain
  int threads = 1;
  int gpus = 0;  // GPUs of each thread, each with one rank; 0: one rank, with host memory
  bool batch = false;
  bool async = false;
  bool mapped = false;
  std::string json;

  int ranks_in_process() const { return threads * std::max(gpus, 1); }
};

// Returns the flags, or the exit status once help or an error has been printed.
std::variant<Flags, int> parse_flags(const Operation& operation, int argc, char** argv);

}  // namespace tutti::perf
