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
  std::optional<int> root;  // every rank in turn, if none
  size_t iterations = 0;    // 0: as many as a steady figure needs
  size_t warmups = 2;
  size_t checks = 1;
  size_t lot = 1;  // how many operations are timed as one
  int gpus = 0;    // in this process, each with a rank; 0: the buffers lie on the host
  bool batch = false;
  bool async = false;
  bool mapped = false;
  std::string json;
};

// The flags; or the status to exit with, once help or an error has been printed.
std::variant<Flags, int> parse_flags(const Operation& operation, int argc, char** argv);

}  // namespace tutti::perf
