// Prints the results in nccl-tests' lines as they come, and writes them as JSON at the end.
#pragma once

#include <optional>
#include <vector>

#include "perf/job.hpp"

namespace tutti::perf {

struct Measurement {
  double seconds;      // per iteration
  double cpu_seconds;  // the part of it until the last call had returned; only with -C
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
  // Prints the header.
  Report(const Operation& operation, const Flags& flags, const Job& job);
  void add(const Row& row);
  // `extra_memory` is the largest of any rank's peak beyond its buffers.
  void finish(uint64_t extra_memory) const;
  // Whether the mean bus bandwidth satisfies NCCL_TESTS_MIN_BW.
  bool is_fast_enough() const;

 private:
  // A measurement in the table's units: microseconds and GB/s.
  struct Figures {
    double time, cpu_time, algbw, busbw;
  };

  Figures figures(const Row& row, const Measurement& measurement) const;
  double mean_bus_bandwidth() const { return bus_bandwidths_ / measurements_; }
  void print_options() const;
  void print_headings() const;
  std::string columns(const Row& row, const Measurement& measurement) const;
  void write_json(uint64_t extra_memory) const;
  void write_nccl_json() const;

  const Operation& operation_;
  const Flags& flags_;
  const std::vector<Place>& places_;
  const int ranks_;  // of rank 0's group
  const std::string start_time_;
  std::string nccl_json_;
  std::vector<Row> rows_;  // kept only for JSON, since -N 0 never ends
  uint64_t wrong_ = 0;
  double bus_bandwidths_ = 0;
  size_t measurements_ = 0;
};

}  // namespace tutti::perf
