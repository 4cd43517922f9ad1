// nccl-tests' flags, and a few of tutti's own.
#include "perf/flags.hpp"

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <charconv>

namespace tutti::perf {
namespace {

constexpr size_t default_size = 32 << 20;
constexpr size_t largest_size = size_t(1) << 40;
constexpr size_t most_sizes = 1'000'000;

size_t parse_size(const std::string& flag, const std::string& text) {
  double number = -1;
  const char* end = text.data() + text.size();
  const std::string unit =
      CLI::detail::to_lower({std::from_chars(text.data(), end, number).ptr, end});
  double scale = 1;
  for (const std::string prefix : {"", "k", "m", "g"}) {
    const bool matches = unit == prefix || unit == prefix + "b" || unit == prefix + "ib";
    if (matches && number >= 0 && number * scale <= largest_size) return number * scale;
    scale *= 1024;
  }
  throw CLI::ValidationError(flag, "'" + text + "' is not a size such as 8, 64K or 1.5G");
}

std::vector<size_t> list_sizes(size_t first, size_t last, size_t step, size_t factor) {
  if (first > last) {
    throw CLI::ValidationError(fmt::format("-b ({} bytes) exceeds -e ({} bytes)", first, last));
  }
  std::vector<size_t> sizes;
  for (size_t size = first; size <= last;
       size = factor > 1 ? std::max<size_t>(size * factor, 1) : size + step) {
    sizes.push_back(size);
    if (sizes.size() > most_sizes) throw CLI::ValidationError("-i", "the step is too small");
  }
  return sizes;
}

bool is_called(const Type& type, const std::string& name) {
  return name == type.name || (!name.empty() && name == type.nccl_name);
}
bool is_called(const Operator& op, const std::string& name) { return name == op.name; }

template <typename Entry>
std::vector<Entry> choose(const std::string& flag, const std::string& text,
                          std::span<const Entry> entries) {
  const std::string name = CLI::detail::to_lower(text);
  if (name == "all") return {entries.begin(), entries.end()};
  std::string names;
  for (const Entry& entry : entries) {
    if (is_called(entry, name)) return {entry};
    names += fmt::format("{}, ", entry.name);
  }
  throw CLI::ValidationError(flag, fmt::format("'{}' is none of {}all", text, names));
}

std::optional<int> parse_root(const std::string& text) {
  if (CLI::detail::to_lower(text) == "all") return std::nullopt;
  int root = -1;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, root).ptr == end && root >= 0) return root;
  throw CLI::ValidationError("-r", "'" + text + "' is neither a rank nor all");
}

}  // namespace

std::variant<Flags, int> parse_flags(const Operation& operation, int argc, char** argv) {
  Flags flags;
  std::string first, last, step = "1M", type = "float32", op = "sum", root = "0";
  size_t factor = 1;
  const CLI::Range positive(1, 1'000'000'000), natural(0, 1'000'000'000);

  CLI::App app(fmt::format("Times and checks {}. Start it with tutti-run.", operation.name));
  app.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  app.add_option("-b,--minbytes", first, "The first size, such as 8 or 64K (32M)");
  app.add_option("-e,--maxbytes", last, "The last size (32M)");
  app.add_option("-i,--stepbytes", step, "The step between sizes (1M)");
  app.add_option("-f,--stepfactor", factor, "The factor between sizes, in place of a step")
      ->check(CLI::Range(1, 1 << 20));
  app.add_option("-n,--iters", flags.iterations, "Timed calls (enough for a steady figure)")
      ->check(positive);
  app.add_option("-w,--warmup_iters", flags.warmups, "Calls before the timing (2)")->check(natural);
  app.add_option("-d,--datatype", type, "A type, or all (float32)");
  app.add_option("-o,--op", op, "An operator, or all (sum)");
  app.add_option("-r,--root", root, "The root, or all (0)");
  app.add_option("-c,--check", flags.checks, "Checked calls after the timing (1)")->check(natural);
  app.add_option("-J,--json", flags.json, "Also write the results to this file");
  app.add_option("-t,--nthreads", flags.threads, "Threads, each with ranks of its own (1)")
      ->check(CLI::Range(1, 64));
  app.add_option("-g,--ngpus", flags.gpus, "Ranks on GPUs that each thread drives (0: host memory)")
      ->check(CLI::Range(0, 64));
  app.add_option("-G,--cudagraph", flags.replays,
                 "Capture the timed calls in a CUDA graph, and launch it so many times (0)")
      ->check(natural);
  app.add_flag("--mapped", flags.mapped,
               "Take the buffers from tutti_mem_alloc; with -g, register them");
  app.add_flag("--async", flags.async, "Post each call with a handle, and wait at once");
  CLI::Option* batch = app.add_option("--batch", flags.operations_per_iteration,
                                      "Time this many operations in one batch")
                           ->check(positive);
  app.add_option("--separate", flags.operations_per_iteration,
                 "Time this many operations, made one by one")
      ->check(positive)
      ->excludes(batch);

  try {
    app.parse(argc, argv);
    flags.batch = bool(*batch);
    if (flags.replays > 0 && flags.gpus == 0) throw CLI::ValidationError("-G needs -g");
    if (flags.replays > 0 && flags.async)
      throw CLI::ValidationError("-G excludes --async, since a replay has no handle");

    flags.types = choose("-d", type, all_types());
    flags.operators = choose("-o", op, all_operators());
    flags.root = parse_root(root);
    size_t from = first.empty() ? default_size : parse_size("-b", first);
    const size_t to = last.empty() ? std::max(from, default_size) : parse_size("-e", last);
    if (first.empty()) from = std::min(from, to);
    flags.sizes = list_sizes(from, to, parse_size("-i", step), factor);
    if (operation.reduces && flags.types.size() == 1 && flags.operators.size() == 1 &&
        !has_meaning(flags.types[0], flags.operators[0])) {
      throw CLI::ValidationError(fmt::format("{} has no meaning for {}", op, type));
    }
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }

  // One script can give every program the same flags: each ignores those that do not apply.
  if (!operation.reduces) flags.operators = {all_operators()[0]};
  if (!operation.rooted) flags.root = 0;
  if (!operation.has_data) {
    flags.sizes = {0};
    flags.types.resize(1);
    flags.checks = 0;
  }
  return flags;
}

}  // namespace tutti::perf
