// tutti-info tells what this machine offers, how well a cluster's hosts are linked, which plan a
// call would get, and what a running job is doing. This file reads its arguments.
#include <fmt/core.h>

#include <CLI/CLI.hpp>

#include "lib/control/history.hpp"
#include "lib/reduce/types.hpp"
#include "tools/info/cluster/check.hpp"
#include "tools/info/cluster/print.hpp"
#include "tools/info/job.hpp"
#include "tools/info/machine.hpp"
#include "tools/info/plan.hpp"

namespace tutti::info {
namespace {

constexpr int usage_error = 2;
constexpr int found_something = 3;

Settings settings_in_force() { return Settings::resolve(nullptr); }

void print_overview() {
  const Settings settings = settings_in_force();
  fmt::print("tutti {}\n\n", TUTTI_VERSION);
  print_topology();
  fmt::print("\n");
  print_transports(settings);
  fmt::print("\n");
  print_settings(settings);
}

void add_settings(CLI::App& app) {
  CLI::App* command = app.add_subcommand("settings", "The settings in force");
  const CLI::Option* reference =
      command->add_flag("--markdown")->description("Their defaults and meanings");
  command->callback(
      [=] { *reference ? print_settings_reference() : print_settings(settings_in_force()); });
}

// `names` are those of the enumerators, in the order of their values.
template <class Enum>
void add_enumerator(CLI::App& command, const char* flags, Enum& value, const auto& names,
                    const char* meaning) {
  const std::vector<std::string> known(names.begin(), names.end());
  const auto set = [known, &value](const std::string& name) {
    value = static_cast<Enum>(std::ranges::find(known, name) - known.begin());
  };
  command.add_option_function<std::string>(flags, set, meaning)
      ->transform(CLI::IsMember(known, CLI::ignore_case));
}

void add_plan(CLI::App& app) {
  struct Arguments {
    PlanQuestion question;
    std::string collective, ranks = "8";
    Config config;
  };
  const auto given = std::make_shared<Arguments>();
  PlanQuestion& question = given->question;
  const std::vector<std::string> names(collective_names.begin(), collective_names.end());

  CLI::App* command = app.add_subcommand("plan", "The plan for a call on an imagined cluster");
  command->add_option("collective", given->collective)
      ->required()
      ->transform(CLI::IsMember(names, CLI::ignore_case));
  command->add_option("-b,--bytes", question.bytes, "In the larger buffer, such as 32M (1M)")
      ->transform(CLI::AsSizeValue(false))
      ->check(CLI::Range(int64_t{0}, int64_t{1} << 60));
  std::array<std::string_view, types.size()> type_names;
  std::ranges::transform(types, type_names.begin(), &TypeInfo::name);
  add_enumerator(*command, "-d,--dtype", question.dtype, type_names,
                 "The type of the elements (float32)");
  add_enumerator(*command, "-o,--op", question.op, op_names, "A reduction's operator (sum)");
  command->add_option("-n,--ranks", given->ranks, "On each host, such as 8, 4,2 or 16x8 (8)");
  command->add_flag("--interleaved", question.interleaved, "Number the ranks across the hosts");
  command->add_flag("--cuda", question.cuda, "The buffers are in CUDA memory, a GPU for each rank");
  command->add_option("--nodes", question.nodes, "NUMA nodes in each host (1)")
      ->check(CLI::Range(1, max_ranks));
  command->add_option("--cores", question.cores, "Cores in each host (enough)")
      ->check(CLI::Range(1, max_ranks));
  command
      ->add_option("--delay", question.delay_milliseconds,
                   "Milliseconds between hosts, one way (0)")
      ->check(CLI::Range(0.0, 1e4));
  command->add_option("--rank", question.rank, "Whose steps to show (0)")
      ->check(CLI::Range(0, max_ranks));
  command->add_option("--root", question.root, "The call's root (0)")
      ->check(CLI::Range(0, max_ranks));
  command->add_option("--cost", question.costs, "NAME=VALUE: a constant of the cost model")
      ->allow_extra_args(false);
  for (const char* key : {"algorithm", "reproducible", "narrow_partials", "transports"}) {
    command->add_option_function<std::string>(
        fmt::format("--{}", key), [=](const std::string& value) { given->config.set(key, value); },
        "The setting of this name");
  }
  command->callback([=] {
    given->question.collective =
        static_cast<Collective>(std::ranges::find(names, given->collective) - names.begin());
    given->question.hosts = parse_hosts(given->ranks);
    print_plan(given->question, Settings::resolve(&given->config));
  });
}

void add_job(CLI::App& app) {
  struct Arguments {
    std::optional<int> process;
    double timeout = 2;
  };
  const auto given = std::make_shared<Arguments>();
  CLI::App* command = app.add_subcommand("job", "What each rank of a running job is doing");
  command->add_option("pid", given->process, "A rank's process on this host (all of them)");
  command->add_option("--timeout", given->timeout, "Seconds to wait for each answer (2)")
      ->check(CLI::Range(0.01, 86400.0));
  command->callback([=] { print_jobs(given->process, given->timeout); });
}

void add_cluster(CLI::App& app, int& status) {
  struct Arguments {
    cluster::Limits limits;
    int local_rank = 0;
    bool json = false;
    bool pairs = false;
  };
  const auto given = std::make_shared<Arguments>();
  CLI::App* command = app.add_subcommand("cluster", "Under a launcher: check each pair of hosts");
  command->add_flag("--json", given->json, "Print JSON");
  command->add_flag("--pairs", given->pairs, "List every pair, however many hosts there are");
  command->add_option("--local-rank", given->local_rank, "Which of each host's ranks measures (0)")
      ->check(CLI::Range(0, max_ranks));
  // CLI::Range lets a NaN pass.
  const CLI::Validator seconds =
      CLI::Range(0.01, 3600.0) & !CLI::IsMember({"nan", "-nan", "+nan"}, CLI::ignore_case);
  command->add_option("--seconds", given->limits.seconds, "To measure each direction for (0.2)")
      ->check(seconds.description("SECONDS"));
  command->add_option("--timeout", given->limits.timeout, "Seconds until a pair has failed (5)")
      ->check(seconds.description("SECONDS"));
  command->callback([given, &status] {
    const std::optional<cluster::Survey> survey = cluster::check(given->limits, given->local_rank);
    if (!survey) return;
    const std::vector<cluster::Finding> findings = cluster::judge(*survey);
    fmt::print("{}", given->json ? cluster::as_json(*survey, findings)
                                 : cluster::as_text(*survey, findings, given->pairs));
    if (!findings.empty()) status = found_something;
  });
}

int run(int argc, char** argv) {
  CLI::App app("Tells about this machine, a cluster, a plan or a running job", "tutti-info");
  app.set_version_flag("--version", "tutti-info " TUTTI_VERSION);
  app.require_subcommand(0, 1);
  app.add_subcommand("topology", "Processors, and the devices nearest to them")
      ->callback(print_topology);
  app.add_subcommand("transports", "Which are usable, and why not the others")->callback([] {
    print_transports(settings_in_force());
  });
  add_settings(app);
  int status = 0;
  add_cluster(app, status);
  add_plan(app);
  add_job(app);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : usage_error;
  }
  if (app.get_subcommands().empty()) print_overview();
  return status;
}

}  // namespace
}  // namespace tutti::info

int main(int argc, char** argv) {
  try {
    return tutti::info::run(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "tutti-info: %s\n", error.what());
    const auto* failure = dynamic_cast<const tutti::Failure*>(&error);
    const bool misused = failure != nullptr && failure->status() == TUTTI_INVALID_ARGUMENT;
    return misused ? tutti::info::usage_error : 1;
  }
}
