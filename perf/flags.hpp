// The command line that all the perf programs share.
#pragma once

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
  int gpus = 0;  // GPUs of this process, each with one rank; 0: the buffers are in host memory
  bool batch = false;
  bool async = false;
  bool mapped = false;
  std::string json;
};

// Returns the flags, or the exit status once help or an error has been printed.
std::variant<Flags, int> parse_flags(const Operation& operation, int argc, char** argv);

}  // namespace tutti::perf
