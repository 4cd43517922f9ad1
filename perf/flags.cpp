// nccl-tests' flags and variables, and a few of tutti's own.
#include "perf/flags.hpp"

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <cstdlib>
#include <filesystem>

namespace tutti::perf {
namespace {

constexpr size_t default_size = 32 << 20;
constexpr size_t largest_size = size_t(1) << 40;
constexpr size_t most_sizes = 1'000'000;

size_t parse_size(const std::string& flag, const std::string& text) {
  char* end = nullptr;
  const double number = std::strtod(text.c_str(), &end);
  const std::string unit = CLI::detail::to_lower(CLI::detail::trim_copy(end));
  double scale = 1;
  for (const std::string prefix : {"", "k", "m", "g"}) {
    const bool matches = unit == prefix || unit == prefix + "b" || unit == prefix + "ib";
    if (matches && end != text.c_str() && number >= 0 && number * scale <= largest_size) {
      return number * scale;
    }
    scale *= 1024;
  }
  throw CLI::ValidationError(flag, "'" + text + "' is not a size such as 8, 64K or 1.5G");
}

std::vector<size_t> list_sizes(const Flags& flags) {
  const size_t first = flags.min_bytes, last = flags.max_bytes, factor = flags.step_factor;
  if (first > last) {
    throw CLI::ValidationError(fmt::format("-b ({} bytes) exceeds -e ({} bytes)", first, last));
  }
  std::vector<size_t> sizes;
  for (size_t size = first; size <= last;
       size = factor > 1 ? std::max<size_t>(size * factor, 1) : size + flags.step_bytes) {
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

// Takes the prefixes 0x and 0b, and otherwise `base`; 0 is as in C.
std::optional<int> parse_natural(const std::string& text, int base = 0) {
  std::string digits = CLI::detail::to_lower(CLI::detail::trim_copy(text));
  if (base == 0 && digits.starts_with("0b")) {
    digits.erase(0, 2);
    base = 2;
  }
  char* end = nullptr;
  const long long number = std::strtoll(digits.c_str(), &end, base);
  if (digits.empty() || *end != '\0' || number < 0 || number > INT32_MAX) return std::nullopt;
  return number;
}

std::optional<int> parse_root(const std::string& text) {
  if (CLI::detail::to_lower(text) == "all" || text == "-1") return std::nullopt;
  if (const std::optional<int> root = parse_natural(text)) return root;
  throw CLI::ValidationError("-r", "'" + text + "' is neither a rank nor all");
}

std::function<int(int)> parse_split(const std::string& text) {
  struct Rule {
    std::string word, symbol;
    int least;
    std::function<int(int, int)> apply;
  };
  const std::string rule = CLI::detail::to_lower(CLI::detail::trim_copy(text));
  for (const Rule& its :
       {Rule{"and", "&", 0, std::bit_and()}, Rule{"or", "|", 0, std::bit_or()},
        Rule{"mod", "%", 1, std::modulus()}, Rule{"div", "/", 1, std::divides()}}) {
    for (const std::string& name : {its.word, its.symbol}) {
      if (!rule.starts_with(name)) continue;
      const int operand = parse_natural(rule.substr(name.size())).value_or(-1);
      if (operand >= its.least) return [=](int process) { return its.apply(process, operand); };
    }
  }
  throw CLI::ValidationError("NCCL_TESTS_SPLIT",
                             "'" + text + "' is not a rule such as AND 0x7, OR 7, MOD 8 or DIV 8");
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? CLI::detail::trim_copy(value) : "";
}

std::optional<int> natural_variable(const char* name, int base) {
  const std::string text = variable(name);
  if (text.empty()) return std::nullopt;
  if (const std::optional<int> number = parse_natural(text, base)) return number;
  throw CLI::ValidationError(name, "'" + text + "' is not a whole number of 0 or more");
}

void read_variables(const Operation& operation, Flags& flags) {
  if (const std::optional<int> mask = natural_variable("NCCL_TESTS_SPLIT_MASK", 16)) {
    flags.group_of_process = [=](int process) { return process & *mask; };
  } else if (const std::string rule = variable("NCCL_TESTS_SPLIT"); !rule.empty()) {
    flags.group_of_process = parse_split(rule);
  }
  if (variable("NCCL_TESTS_DEVICE") != "-1") {
    flags.first_gpu = natural_variable("NCCL_TESTS_DEVICE", 10);
  }
  if (flags.first_gpu && flags.gpus == 0) {
    flags.notices.emplace_back("NCCL_TESTS_DEVICE does not apply without -g");
  }
  if (const std::string text = variable("NCCL_TESTS_MIN_BW"); !text.empty()) {
    if (!CLI::detail::lexical_cast(text, flags.min_bandwidth.emplace())) {
      throw CLI::ValidationError("NCCL_TESTS_MIN_BW", "'" + text + "' is not a number of GB/s");
    }
  }
  for (const char* name : {"NCCL_TESTS_ALLTOALLV_MATRIX_FILE", "NCCL_TESTS_ALLTOALLV_SPREAD"}) {
    if (operation.name != "alltoallv" || variable(name).empty()) continue;
    throw CLI::ValidationError(
        fmt::format("{} cannot apply: this program has one pattern of blocks", name));
  }
}

// A flag of nccl-tests that has nothing to act on here. Its default value is taken in silence.
struct ForeignFlag {
  std::string names;
  int default_value;
  bool changes_figures;  // so that another value is an error, and not a notice
  std::string reason;
};

void add_foreign_flags(CLI::App& app, Flags& flags) {
  const std::string no_device_api = "tutti does not have NCCL's device API";
  const std::string no_samples = "this program does not time single iterations";
  for (const ForeignFlag& flag : std::vector<ForeignFlag>{
           {"-y,--stream_null", 0, true, "each rank needs a stream of its own"},
           {"-x,--cta_policy", 0, true, "tutti does not have NCCL's policies for thread blocks"},
           {"-D,--device_implementation", 0, true, no_device_api},
           {"-V,--device_cta_count", 16, false, no_device_api},
           {"-I,--per_iter_timing", 0, true, no_samples},
           {"-K,--per_iter_skip", 0, false, no_samples},
           {"-M,--memory", 0, false, "only host memory is measured, and it is always reported"}}) {
    const auto take = [flag, &flags](int value) {
      if (value == flag.default_value) return;
      const std::string text =
          fmt::format("{} {} cannot apply: {}", flag.names, value, flag.reason);
      if (flag.changes_figures) throw CLI::ValidationError(text);
      flags.notices.push_back(text);
    };
    app.add_option_function<int>(flag.names, take,
                                 fmt::format("Only {}: {}", flag.default_value, flag.reason))
        ->group("Flags of nccl-tests that cannot apply");
  }
}

// The flags whose values need a look at other flags.
struct RawFlags {
  std::string first, last, step = "1M", type = "float32", op = "sum", root = "0";
  int registration = 0;
};

void add_flags(CLI::App& app, Flags& flags, RawFlags& raw) {
  const CLI::Range positive(1, 1'000'000'000), natural(0, 1'000'000'000), bit(0, 1);
  app.add_option("-b,--minbytes", raw.first, "The first size, such as 8 or 64K (32M)");
  app.add_option("-e,--maxbytes", raw.last, "The last size (32M)");
  app.add_option("-i,--stepbytes", raw.step, "The step between sizes (1M)");
  app.add_option("-f,--stepfactor", flags.step_factor,
                 "The factor between sizes, in place of a step")
      ->check(CLI::Range(0, 1 << 20));
  app.add_option("-n,--iters", flags.iterations, "Timed calls (enough for a steady figure)")
      ->check(positive);
  app.add_option("-w,--warmup_iters", flags.warmups, "Calls before the timing (2)")->check(natural);
  app.add_option("-m,--agg_iters", flags.aggregated,
                 "Operations in each batch; the time is for one of them (1)")
      ->check(positive);
  app.add_option("-N,--run_cycles", flags.cycles, "Runs over the sizes; 0 never ends (1)")
      ->check(natural);
  app.add_option("-d,--datatype", raw.type, "A type, or all (float32)");
  app.add_option("-o,--op", raw.op, "An operator, or all (sum)");
  app.add_option("-r,--root", raw.root, "The root, or all (0)");
  app.add_option("-c,--check", flags.checks, "Checked calls after the timing (1)")->check(natural);
  app.add_option("-a,--average", flags.average,
                 "The time is 0: rank 0's, 1: the mean, 2: the least, 3: the most (1)")
      ->check(CLI::Range(0, 3));
  app.add_option("-z,--blocking", flags.blocking,
                 "After each call, 1: wait and barrier, 2: wait, 3: as 1, barrier untimed (0)")
      ->check(CLI::Range(0, 3));
  app.add_option("-T,--timeout", flags.timeout, "Seconds that a call waits for a rank")
      ->check(natural);
  app.add_option("-u,--unalign", flags.unalign, "Shift the buffers by so many elements (0)")
      ->check(CLI::Range(0, 1 << 20));
  app.add_option("-C,--report_cputime", flags.cpu_time,
                 "1: show the time until the calls have returned (0)")
      ->check(bit);
  app.add_option("-S,--report_timestamps", flags.timestamps, "1: end each row with the date (0)")
      ->check(bit);
  app.add_option("-J,--output_file", flags.nccl_json, "Also write nccl-tests' JSON to this file");
  app.add_option("-t,--nthreads", flags.threads, "Threads, each with ranks of its own (1)")
      ->check(CLI::Range(1, 64));
  app.add_option("-g,--ngpus", flags.gpus, "Ranks on GPUs that each thread drives (0: host memory)")
      ->check(CLI::Range(0, 64));
  app.add_option("-p,--parallel_init", "0 or 1: a process's ranks always start in parallel")
      ->check(bit);
  app.add_option("-G,--cudagraph", flags.replays,
                 "Capture the timed calls in a CUDA graph, and launch it so many times (0)")
      ->check(natural);
  app.add_option("-R,--local_register", raw.registration, "1 or 2: as --mapped (0)")
      ->check(CLI::Range(0, 2));

  app.add_option("--json", flags.json, "Also write tutti's JSON to this file");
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
}

// nccl-tests' getopt_long takes the start of a long flag, if only one flag starts so.
std::string spell_out(const CLI::App& app, const std::string& argument) {
  if (!argument.starts_with("--")) return argument;
  const size_t end = std::min(argument.find('='), argument.size());
  std::vector<std::string> names;
  for (const CLI::Option* option : app.get_options()) {
    if (option->get_name().starts_with(argument.substr(0, end)))
      names.push_back(option->get_name());
  }
  return names.size() == 1 ? names[0] + argument.substr(end) : argument;
}

void settle_calls(const Operation& operation, const CLI::App& app, Flags& flags) {
  flags.batch = app.count("--batch") > 0;
  if (flags.aggregated > 1) {
    if (flags.batch || app.count("--separate") > 0) {
      throw CLI::ValidationError("-m excludes --batch and --separate");
    }
    flags.batch = true;
    flags.operations_per_iteration = flags.aggregated;
  }
  if (flags.batch && operation.has_rounds) {
    throw CLI::ValidationError("-m and --batch cannot apply: each round needs the one before");
  }
  if (flags.replays == 0) return;
  if (flags.gpus == 0) throw CLI::ValidationError("-G needs -g");
  if (flags.async) throw CLI::ValidationError("-G excludes --async, since a replay has no handle");
  if (flags.blocking != Blocking::nothing) {
    throw CLI::ValidationError("-G excludes -z, since the host cannot wait inside a graph");
  }
}

void settle_data(const Operation& operation, const RawFlags& raw, Flags& flags) {
  if (raw.op == "mulsum") {
    throw CLI::ValidationError("-o mulsum cannot apply: this program gives no factor with a sum");
  }
  flags.types = choose("-d", raw.type, all_types());
  flags.operators = choose("-o", raw.op, all_operators());
  flags.root = parse_root(raw.root);
  flags.min_bytes = raw.first.empty() ? default_size : parse_size("-b", raw.first);
  flags.max_bytes =
      raw.last.empty() ? std::max(flags.min_bytes, default_size) : parse_size("-e", raw.last);
  if (raw.first.empty()) flags.min_bytes = std::min(flags.min_bytes, flags.max_bytes);
  flags.step_bytes = parse_size("-i", raw.step);
  flags.sizes = list_sizes(flags);
  if (operation.reduces && flags.types.size() == 1 && flags.operators.size() == 1 &&
      !has_meaning(flags.types[0], flags.operators[0])) {
    throw CLI::ValidationError(fmt::format("{} has no meaning for {}", raw.op, raw.type));
  }
  flags.mapped = flags.mapped || raw.registration > 0;
  if (raw.registration == 2) {
    flags.notices.emplace_back("-R 2 runs as -R 1: tutti has no symmetric windows");
  }
}

// One script can give every program the same flags, so these are notices and not errors.
void drop_unused(const Operation& operation, const RawFlags& raw, Flags& flags) {
  const auto notice = [&](bool was_given, const char* flag) {
    if (was_given)
      flags.notices.push_back(fmt::format("{} does not apply to {}", flag, operation.name));
  };
  if (!operation.reduces) {
    notice(flags.operators.back().op != TUTTI_SUM, "-o");
    flags.operators = {all_operators()[0]};
  }
  if (!operation.rooted) {
    notice(flags.root != 0, "-r");
    flags.root = 0;
  }
  if (!operation.has_data) {
    notice(!raw.first.empty() || !raw.last.empty(), "a size");
    notice(flags.types.back().dtype != TUTTI_FLOAT32, "-d");
    flags.sizes = {0};
    flags.min_bytes = flags.max_bytes = flags.checks = 0;
    flags.types.resize(1);
  }
}

}  // namespace

std::variant<Flags, int> parse_flags(const Operation& operation, int argc, char** argv) {
  Flags flags{.program = std::filesystem::path(argv[0]).filename(),
              .arguments = {argv, argv + argc}};
  RawFlags raw;
  CLI::App app(fmt::format("Times and checks {}. Start it with any launcher.", operation.name),
               flags.program);
  app.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  add_flags(app, flags, raw);
  add_foreign_flags(app, flags);

  std::vector<std::string> last_first;
  for (int i = argc - 1; i > 0; --i) last_first.push_back(spell_out(app, argv[i]));
  try {
    app.parse(last_first);
    settle_calls(operation, app, flags);
    settle_data(operation, raw, flags);
    read_variables(operation, flags);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  drop_unused(operation, raw, flags);
  return flags;
}

}  // namespace tutti::perf
