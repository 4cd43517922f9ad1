// tutti-run starts the ranks of a job, here or on several hosts. This file reads its arguments.
#include <fcntl.h>
#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <filesystem>

#include "tools/run/agent.hpp"
#include "tools/run/hostfile.hpp"
#include "tools/run/launcher.hpp"

namespace tutti::run {
namespace {

constexpr int usage_error = 2;

bool is_set_by_launcher(std::string_view name) {
  return name == "TUTTI_RANK" || name == "TUTTI_SIZE" || name == "TUTTI_ADDRESS" ||
         name == "TUTTI_SECRET";
}

// tutti's settings, and then each NAME or NAME=VALUE that was asked for.
std::vector<std::string> gather_variables(const std::vector<std::string>& asked) {
  std::vector<std::string> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry, name = text.substr(0, text.find('='));
    if (name.starts_with("TUTTI_") && !is_set_by_launcher(name)) variables.emplace_back(text);
  }
  for (const std::string& text : asked) {
    const std::string name = text.substr(0, text.find('='));
    const char* own = std::getenv(name.c_str());
    if (name.empty()) throw std::runtime_error("-x needs NAME or NAME=VALUE");
    if (is_set_by_launcher(name)) throw std::runtime_error("-x: tutti-run itself sets " + name);
    if (name == text && own == nullptr) throw std::runtime_error("-x: " + name + " is not set");
    variables.push_back(name == text ? fmt::format("{}={}", name, own) : text);
  }
  return variables;
}

// Fills in `job`; throws CLI::ParseError for help, too.
void read_arguments(CLI::App& app, int argc, char** argv, Job& job) {
  const std::map<std::string, Binding> bindings{{"share", Binding::share}, {"none", Binding::none}};
  std::optional<int> size;
  std::string hosts = "localhost", hostfile, binding = "share";
  std::vector<std::string> variables;

  app.set_version_flag("--version", "tutti-run " TUTTI_VERSION);
  app.add_option("-n", size, "The number of ranks (with hosts: their slots)")
      ->check(CLI::Range(1, max_ranks));
  CLI::Option* listed = app.add_option("-H,--hosts", hosts, "Hosts and their slots, as a:4,b:4");
  CLI::Option* filed =
      app.add_option("--hostfile", hostfile, "A hostfile of Open MPI, MPICH or mlx.launch")
          ->excludes(listed);
  app.add_option("-x", variables, "NAME or NAME=VALUE: a variable for every rank")
      ->allow_extra_args(false);
  app.add_option("--bind", binding, "How ranks are bound to cores (share)")
      ->transform(CLI::IsMember(bindings, CLI::ignore_case));
  app.add_flag("--tag", job.tag, "Begin each line of output with its rank");
  app.add_option("--grace", job.grace, "Seconds that ranks get after a failure or a signal (2)")
      ->check(CLI::Range(0.0, 86400.0));
  app.add_option("--restart", job.restarts,
                 "Go on without a failed rank, and replace it up to N times")
      ->check(CLI::Range(0, 1'000'000));
  app.add_option("--wdir", job.directory, "The ranks' working directory (this one)");
  app.add_option("--ssh", job.ssh, "The command that reaches another host (ssh)");
  app.add_option("--remote-path", job.agent, "Where tutti-run lies on the other hosts (as here)");
  app.add_option("--address", job.address, "Where the other hosts reach rank 0's (found)");
  app.add_option("--silence", job.silence, "Seconds after which a silent host is lost (60)")
      ->check(CLI::Range(2, 86400));
  app.prefix_command();
  app.parse(argc, argv);

  job.command = app.remaining();
  if (!job.command.empty() && job.command[0] == "--") {
    job.command.erase(job.command.begin());
  } else if (!job.command.empty() && job.command[0].starts_with('-')) {
    throw std::runtime_error("there is no option " + job.command[0] + "; see --help");
  }
  if (job.command.empty()) throw std::runtime_error("name a program to run; see --help");
  if (!size && !*listed && !*filed) throw std::runtime_error("give the number of ranks with -n");
  if (std::isnan(job.grace)) throw std::runtime_error("--grace needs a number");

  HostList list = *filed ? read_hostfile(hostfile) : parse_hosts(hosts);
  job.hosts = place_ranks(list.entries, size);
  for (const Host& host : job.hosts) job.size += host.ranks.size();
  if (job.address.empty() && job.hosts.size() > 1) job.address = list.entries[0].address;
  list.variables.insert(list.variables.end(), variables.begin(), variables.end());
  job.variables = gather_variables(list.variables);
  if (job.restarts) job.variables.emplace_back("TUTTI_SURVIVE=1");
  job.binding = bindings.at(binding);
  if (job.agent.empty()) job.agent = std::filesystem::read_symlink("/proc/self/exe");
}

int run(int argc, char** argv) {
  // If a standard stream is closed, a pipe must not take its number.
  int spare = 0;
  while ((spare = check(open("/dev/null", O_RDWR), "/dev/null")) <= STDERR_FILENO) continue;
  close(spare);

  if (argc == 2 && std::string_view(argv[1]) == "--agent") {
    run_agent(MessageStream(Descriptor(STDIN_FILENO), Descriptor(STDOUT_FILENO), "the launcher"),
              Location::remote);
    return 0;
  }
  Job job;
  CLI::App app("Starts the ranks of a job: tutti-run [OPTIONS] PROGRAM [ARGUMENTS]", "tutti-run");
  try {
    read_arguments(app, argc, argv, job);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const std::exception& error) {
    fmt::print(stderr, "tutti-run: {}\n", error.what());
    return usage_error;
  }
  return launch(job);
}

}  // namespace
}  // namespace tutti::run

int main(int argc, char** argv) {
  try {
    return tutti::run::run(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "tutti-run: %s\n", error.what());
    return 1;
  }
}
