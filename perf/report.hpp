// Prints the results in nccl-tests' columns as they come, and writes them as JSON at the end.
#pragma once

#include <optional>
#include <vector>

#include "perf/flags.hpp"

namespace tutti::perf {

struct Measurement {
  double seconds;  // per iteration
  size_t iterations;
  std::optional<uint64_t> wrong;  // elements, on all ranks together
};

struct Row {
  size_t bytes, count;
  Type type;
  Operator op;
  int root;
  Measurement out_of_place;
  std::optional<Measurement> in_place;

  uint64_t wrong() const {
    return out_of_place.wrong.value_or(0) + (in_place ? in_place->wrong.value_or(0) : 0);
  }
};

class Report {
 public:
  Report(const Operation& operation, const Flags& flags, int ranks);
  void add(const Row& row);
  // `extra_memory` is the largest of any rank's peak beyond its buffers.
  void finish(uint64_t extra_memory);

 private:
  // In GB/s.
  double algorithm_bandwidth(const Row& row, const Measurement& measurement) const;
  double bus_bandwidth(const Row& row, const Measurement& measurement) const;
  std::string columns(const Row& row, const std::optional<Measurement>& measurement) const;
  void write_json(uint64_t extra_memory, uint64_t wrong, double mean_bus_bandwidth) const;

  const Operation& operation_;
  const Flags& flags_;
  const int ranks_;
  std::vector<Row> rows_;
};

}  // namespace tutti::perf
