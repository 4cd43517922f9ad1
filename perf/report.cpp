// The table and the JSON files. Scripts for nccl-tests find lines by words such as "Rank",
// "device", "bandwidth" and "out-of-place", so tutti's own lines avoid those words.
#include "perf/report.hpp"

#include <fmt/chrono.h>
#include <fmt/format.h>

#include <filesystem>

#include "perf/json_file.hpp"

namespace tutti::perf {
namespace {

constexpr int json_version = 1, nccl_json_version = 3;
// nccl-tests lets a run fall this far short of NCCL_TESTS_MIN_BW.
constexpr double bandwidth_tolerance = 0.9;

std::string timestamp() {
  return fmt::format("{:%Y-%m-%d %H:%M:%S}", fmt::localtime(std::time(nullptr)));
}

// nccl-tests keeps the results of earlier runs, and goes on to FILE.0, FILE.1 and so on.
std::string unused_path(const std::string& wanted) {
  std::string path = wanted;
  for (int i = 0; std::filesystem::is_regular_file(path); ++i) {
    path = fmt::format("{}.{}", wanted, i);
  }
  return path;
}

std::string_view nccl_name(const Type& type) {
  return type.nccl_name.empty() ? type.name : type.nccl_name;
}

// Parsers want a number in each column. So an operation with no form in place repeats its figures.
Measurement second_half(const Row& row) {
  Measurement unchecked = row.out_of_place;
  unchecked.wrong.reset();
  return row.in_place.value_or(unchecked);
}

Json wrong_or_null(const Measurement& measurement) {
  return measurement.wrong ? Json(*measurement.wrong) : Json();
}

const char* verdict(bool is_good) { return is_good ? "OK" : "FAILED"; }

}  // namespace

Report::Report(const Operation& operation, const Flags& flags, const Job& job)
    : operation_(operation),
      flags_(flags),
      places_(job.places()),
      ranks_(tutti_comm_size(job.groups()[0])),
      start_time_(timestamp()),
      nccl_json_(unused_path(flags.nccl_json)) {
  // A bad path should fail now, and not after the measurements.
  for (const std::string& path : {flags.json, nccl_json_}) {
    if (!path.empty()) write_json_file(path, nullptr);
  }
  for (const std::string& notice : flags.notices) {
    fmt::print(stderr, "# {}: {}\n", flags.program, notice);
  }
  if (!nccl_json_.empty()) fmt::print("# Writing JSON output to {}\n", nccl_json_);
  print_options();
  fmt::print("#\n# Using devices\n");
  for (int rank = 0; const Place& place : places_) {
    fmt::print("#  Rank {:2} Group {:2} Pid {:6} on {:>10} device {:2} [{}] {}\n", rank++,
               place.group, place.pid, place.host.data(), place.device, place.bus.data(),
               place.name.data());
  }
  print_headings();
  std::fflush(stdout);
}

void Report::print_options() const {
  const Flags& flags = flags_;
  fmt::print("# tutti {} {}: ranks {}, {} {} buffers, {} calls", tutti_version(), operation_.name,
             ranks_, flags.mapped ? "mapped" : "private", flags.gpus > 0 ? "CUDA" : "host",
             flags.async      ? "asynchronous"
             : flags.gpus > 0 ? "enqueued"
                              : "blocking");
  if (flags.aggregated == 1 && (flags.batch || flags.operations_per_iteration > 1)) {
    fmt::print(", each time for {} {}", flags.operations_per_iteration,
               flags.batch ? "in a batch" : "one by one");
  }
  if (flags.replays > 0) fmt::print(", {} launches of a graph", flags.replays);
  if (flags.iterations == 0) fmt::print(", as many as a steady figure needs");
  fmt::print("\n# Collective test starting: {}\n", flags.program);
  const bool by_factor = flags.step_factor > 1;
  fmt::print(
      "# nThread {} nGpus {} minBytes {} maxBytes {} step: {}({}) warmup iters: {} iters: {} "
      "agg iters: {} validation: {} graph: {} unalign: {}\n",
      flags.threads, flags.gpus, flags.min_bytes, flags.max_bytes,
      by_factor ? flags.step_factor : flags.step_bytes, by_factor ? "factor" : "bytes",
      flags.warmups, flags.iterations, flags.aggregated, flags.checks, flags.replays,
      flags.unalign);
  if (flags.blocking != Blocking::nothing) {
    constexpr std::array what{"", "a wait and a barrier", "a wait",
                              "a wait and an untimed barrier"};
    fmt::print("# Blocking Enabled: {} after each call\n", what.at(int(flags.blocking)));
  }
  if (!operation_.has_in_place) {
    fmt::print("# {} has no form in place, so each row repeats its figures\n", operation_.name);
  }
}

void Report::print_headings() const {
  fmt::print("#\n#{:53}{:^37}{:^37}\n", "", "out-of-place", "in-place");
  constexpr std::string_view line =
      "#{0:>11}{1:>14}{2:>12}{3:>8}{4:>8}"
      "{5:>11}{6:>9}{7:>9}{8:>8}{5:>11}{6:>9}{7:>9}{8:>8}{9}\n";
  fmt::print(line, "size", "count", "type", "redop", "root", flags_.cpu_time ? "cputime" : "time",
             "algbw", "busbw", "#wrong", flags_.timestamps ? "            timestamp" : "");
  fmt::print(line, "(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", "", "");
}

Report::Figures Report::figures(const Row& row, const Measurement& measurement) const {
  const double algbw = 1e-9 * row.bytes * flags_.operations_per_iteration / measurement.seconds;
  const double busbw = algbw * operation_.bus_factor(ranks_), scale = 1e6 / flags_.aggregated;
  return {measurement.seconds * scale, measurement.cpu_seconds * scale,
          operation_.algbw_is_busbw ? busbw : algbw, busbw};
}

std::string Report::columns(const Row& row, const Measurement& measurement) const {
  const Figures its = figures(row, measurement);
  const double time = flags_.cpu_time ? its.cpu_time : its.time;
  return fmt::format(" {:10.{}f} {:8.2f} {:8.2f} {:>7}", time, time < 100 ? 3 : 1, its.algbw,
                     its.busbw, measurement.wrong ? std::to_string(*measurement.wrong) : "N/A");
}

void Report::add(const Row& row) {
  fmt::print("{:12} {:13} {:>11} {:>7} {:7}{}{}{}\n", row.bytes, row.count, nccl_name(row.type),
             row.op.name, row.root, columns(row, row.out_of_place), columns(row, second_half(row)),
             flags_.timestamps ? "  " + timestamp() : "");
  std::fflush(stdout);
  wrong_ += row.wrong();
  bus_bandwidths_ += figures(row, row.out_of_place).busbw + figures(row, second_half(row)).busbw;
  measurements_ += 2;
  if (!flags_.json.empty() || !nccl_json_.empty()) rows_.push_back(row);
}

bool Report::is_fast_enough() const {
  return mean_bus_bandwidth() >= bandwidth_tolerance * flags_.min_bandwidth.value_or(0);
}

void Report::finish(uint64_t extra_memory) const {
  fmt::print("# Out of bounds values : {} {}\n", wrong_, verdict(wrong_ == 0));
  // With an exponent, most parsers would read 5e-05 as 5.
  fmt::print("# Avg bus bandwidth    : {:f} {}\n", mean_bus_bandwidth(),
             flags_.min_bandwidth ? verdict(is_fast_enough()) : "");
  fmt::print("# Peak memory beyond the buffers : {:.1f} MiB\n", extra_memory / 1048576.0);
  fmt::print("#\n# Collective test concluded: {}\n#\n\n", flags_.program);
  std::fflush(stdout);
  if (!flags_.json.empty()) write_json(extra_memory);
  if (!nccl_json_.empty()) write_nccl_json();
}

void Report::write_json(uint64_t extra_memory) const {
  const auto describe = [&](const Row& row, const std::optional<Measurement>& measurement) -> Json {
    if (!measurement) return nullptr;
    const Figures its = figures(row, *measurement);
    return {{"time_us", its.time},
            {"algbw_gbps", its.algbw},
            {"busbw_gbps", its.busbw},
            {"iterations", measurement->iterations},
            {"wrong", wrong_or_null(*measurement)}};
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
                 {"operations_per_time", flags_.operations_per_iteration / flags_.aggregated},
                 {"results", results},
                 {"peak_memory_beyond_buffers", extra_memory},
                 {"wrong", wrong_},
                 {"avg_busbw_gbps", mean_bus_bandwidth()}};
  write_json_file(flags_.json, all);
}

// In nccl-tests' layout, roots and truth values are strings. Its "env" would hold the job's secret,
// so that list stays empty.
void Report::write_nccl_json() const {
  const auto truth = [](bool value) { return value ? "true" : "false"; };
  const auto describe = [&](const Row& row, const Measurement& measurement) -> Json {
    const Figures its = figures(row, measurement);
    return {{flags_.cpu_time ? "cpu_time" : "time", flags_.cpu_time ? its.cpu_time : its.time},
            {"alg_bw", its.algbw},
            {"bus_bw", its.busbw},
            {"nwrong", wrong_or_null(measurement)}};
  };
  Json devices = Json::array(), results = Json::array();
  for (const Place& place : places_) {
    devices.push_back({{"rank", devices.size()},
                       {"group", place.group},
                       {"pid", place.pid},
                       {"hostname", place.host.data()},
                       {"device", place.device},
                       {"device_hex", place.bus.data()},
                       {"device_info", place.name.data()}});
  }
  for (const Row& row : rows_) {
    results.push_back(
        {{"size", row.bytes},
         {"count", row.count},
         {"type", nccl_name(row.type)},
         {"redop", row.op.name},
         {"root", fmt::format("{:6}", row.root)},
         {"out_of_place", describe(row, row.out_of_place)},
         {"in_place", describe(row, second_half(row))},
         {"actual_iterations", row.out_of_place.iterations / std::max<size_t>(flags_.replays, 1)},
         {"experiment_name", ""}});
  }
  const bool by_factor = flags_.step_factor > 1;
  const Json config{{"nthreads", flags_.threads},
                    {"ngpus", flags_.gpus},
                    {"minimum_bytes", flags_.min_bytes},
                    {"maximum_bytes", flags_.max_bytes},
                    {by_factor ? "step_factor" : "step_bytes",
                     by_factor ? flags_.step_factor : flags_.step_bytes},
                    {"warmup_iters", flags_.warmups},
                    {"iterations", flags_.iterations},
                    {"aggregated_iterations", flags_.aggregated},
                    {"validation", flags_.checks},
                    {"graph", flags_.replays},
                    {"blocking_collectives", truth(flags_.blocking != Blocking::nothing)},
                    {"per_iter_timing", truth(false)},
                    {"per_iter_skip", 0},
                    {"parallel_init", truth(flags_.ranks_in_process() > 1)},
                    {"devices", devices}};
  const char* fast_enough = flags_.min_bandwidth ? truth(is_fast_enough()) : "unchecked";
  write_json_file(nccl_json_, {{"version", nccl_json_version},
                               {"start_time", start_time_},
                               {"args", flags_.arguments},
                               {"env", Json::array()},
                               {"tutti", tutti_version()},
                               {"config", config},
                               {"results", results},
                               {"out_of_bounds", {{"count", wrong_}, {"okay", truth(wrong_ == 0)}}},
                               {"average_bus_bandwidth",
                                {{"bandwidth", mean_bus_bandwidth()}, {"okay", fast_enough}}},
                               {"errors", Json::array()},
                               {"end_time", timestamp()}});
}

}  // namespace tutti::perf
