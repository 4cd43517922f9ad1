// The table and the JSON file.
#include "perf/report.hpp"

#include <fmt/format.h>

#include "perf/json_file.hpp"

namespace tutti::perf {
namespace {

constexpr int json_version = 1;

}  // namespace

Report::Report(const Operation& operation, const Flags& flags, int ranks)
    : operation_(operation), flags_(flags), ranks_(ranks) {
  // A bad path should fail now, and not after the measurements.
  if (!flags.json.empty()) write_json_file(flags.json, nullptr);
  fmt::print("# tutti {} {}: ranks {}, {} {}buffers, {} calls", tutti_version(), operation.name,
             ranks, flags.mapped ? "mapped" : "private", flags.gpus > 0 ? "CUDA " : "",
             flags.async      ? "asynchronous"
             : flags.gpus > 0 ? "enqueued"
                              : "blocking");
  if (flags.batch || flags.operations_per_iteration > 1) {
    fmt::print(", each time for {} {}", flags.operations_per_iteration,
               flags.batch ? "in a batch" : "one by one");
  }
  if (flags.replays > 0) fmt::print(", {} launches of a graph", flags.replays);
  fmt::print("\n#\n#{:53}{:^37}{:^37}\n", "", "out-of-place", "in-place");
  constexpr std::string_view line =
      "#{0:>11}{1:>14}{2:>12}{3:>8}{4:>8}"
      "{5:>11}{6:>9}{7:>9}{8:>8}{5:>11}{6:>9}{7:>9}{8:>8}\n";
  fmt::print(line, "size", "count", "type", "redop", "root", "time", "algbw", "busbw", "#wrong");
  fmt::print(line, "(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", "");
  std::fflush(stdout);
}

double Report::algorithm_bandwidth(const Row& row, const Measurement& measurement) const {
  return 1e-9 * row.bytes * flags_.operations_per_iteration / measurement.seconds;
}

double Report::bus_bandwidth(const Row& row, const Measurement& measurement) const {
  return algorithm_bandwidth(row, measurement) * operation_.bus_factor(ranks_);
}

std::string Report::columns(const Row& row, const std::optional<Measurement>& measurement) const {
  if (!measurement) return fmt::format("{0:>11}{0:>9}{0:>9}{0:>8}", "N/A");
  const double microseconds = measurement->seconds * 1e6;
  return fmt::format(" {:10.{}f} {:8.2f} {:8.2f} {:>7}", microseconds, microseconds < 100 ? 3 : 1,
                     algorithm_bandwidth(row, *measurement), bus_bandwidth(row, *measurement),
                     measurement->wrong ? std::to_string(*measurement->wrong) : "N/A");
}

void Report::add(const Row& row) {
  fmt::print("{:12} {:13} {:>11} {:>7} {:7}{}{}\n", row.bytes, row.count, row.type.name,
             row.op.name, row.root, columns(row, row.out_of_place), columns(row, row.in_place));
  std::fflush(stdout);
  rows_.push_back(row);
}

void Report::finish(uint64_t extra_memory) {
  uint64_t wrong = 0;
  double total = 0;
  for (const Row& row : rows_) {
    wrong += row.wrong();
    total += bus_bandwidth(row, row.out_of_place);
    if (row.in_place) total += bus_bandwidth(row, *row.in_place);
  }
  const double mean = total / rows_.size() / (operation_.has_in_place ? 2 : 1);
  fmt::print("# Peak memory beyond the buffers : {:.1f} MiB\n", extra_memory / 1048576.0);
  fmt::print("# Out of bounds values : {} {}\n", wrong, wrong == 0 ? "OK" : "FAILED");
  fmt::print("# Avg bus bandwidth    : {:g}\n", mean);
  std::fflush(stdout);
  if (!flags_.json.empty()) write_json(extra_memory, wrong, mean);
}

void Report::write_json(uint64_t extra_memory, uint64_t wrong, double mean_bus_bandwidth) const {
  const auto describe = [&](const Row& row, const std::optional<Measurement>& measurement) -> Json {
    if (!measurement) return nullptr;
    return {{"time_us", measurement->seconds * 1e6},
            {"algbw_gbps", algorithm_bandwidth(row, *measurement)},
            {"busbw_gbps", bus_bandwidth(row, *measurement)},
            {"iterations", measurement->iterations},
            {"wrong", measurement->wrong ? Json(*measurement->wrong) : Json()}};
  };
  Json results = Json::array();
  for (const Row& row : rows_) {
    results.push_back({{"size", row.bytes},
                       {"count", row.count},
                       {"type", row.type.name},
                       {"redop", row.op.name},
                       {"root", row.root},
                       {"out_of_place", describe(row, row.out_of_place)},
                       {"in_place", describe(row, row.in_place)}});
  }
  const Json all{{"version", json_version},
                 {"tutti", tutti_version()},
                 {"operation", operation_.name},
                 {"ranks", ranks_},
                 {"threads", flags_.threads},
                 {"gpus", flags_.gpus},
                 {"graph_launches", flags_.replays},
                 {"mapped", flags_.mapped},
                 {"async", flags_.async},
                 {"batch", flags_.batch},
                 {"operations_per_time", flags_.operations_per_iteration},
                 {"results", results},
                 {"peak_memory_beyond_buffers", extra_memory},
                 {"wrong", wrong},
                 {"avg_busbw_gbps", mean_bus_bandwidth}};
  write_json_file(flags_.json, all);
}

}  // namespace tutti::perf
