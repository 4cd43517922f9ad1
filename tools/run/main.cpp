// tutti-run starts the ranks of a job, here or on several hosts. This file makes the job.
#include <fcntl.h>
#include <fmt/core.h>

#include <filesystem>

#include "tools/run/agent.hpp"
#include "tools/run/allocation.hpp"
#include "tools/run/connect.hpp"
#include "tools/run/launcher.hpp"
#include "tools/run/options.hpp"
#include "tools/run/text.hpp"

namespace tutti::run {
namespace {

constexpr int usage_error = 2;

// The hosts that the options name, or else those of the allocation, or else this one.
HostList choose_hosts(Options& options) {
  if (options.hostfile && options.hosts) return select_hosts(*options.hostfile, *options.hosts);
  if (options.hostfile) return *options.hostfile;
  if (options.hosts) return *options.hosts;

  Placement& placement = options.placement;
  if (const std::optional<Allocation> allocation = find_allocation(options.ssh.has_value())) {
    options.job.allocation = allocation->system;
    options.job.uses_srun = allocation->has_srun;
    // The ranks get the job's variables, which srun passes on by itself, and share all its hosts.
    if (!options.forwarding && !allocation->has_srun) options.forwarding = Forwarding::allocation;
    if (!placement.mapping && !placement.per_host) {
      placement.mapping = Order::by_node;
      placement.ranking = placement.ranking.value_or(Order::by_slot);
    }
    return {allocation->hosts};
  }
  if (!placement.size && !placement.per_host) refuse("give the number of ranks with -n");
  return {{{.name = "localhost", .slots = placement.size.value_or(1)}}};
}

Binding choose_binding(const Options& options) {
  Binding binding = options.job.binding;
  if (!options.cpus_per_rank || binding.unit == Unit::none) return binding;
  if (binding.unit > Unit::core) refuse("PE=N binds to cores or hardware threads; drop --bind-to");
  if (binding.unit == Unit::share) binding.unit = options.cpu;
  binding.count = *options.cpus_per_rank;
  return binding;
}

Job make_job(Options options) {
  HostList list = choose_hosts(options);
  if (options.avoids_this_host) {
    std::erase_if(list.entries, [](const HostEntry& entry) { return is_this_host(entry.name); });
    if (list.entries.empty()) refuse("--nolocal leaves no host to run on");
  }
  Job job = options.job;
  job.hosts = place_ranks(list.entries, options.placement);
  for (const Host& host : job.hosts) job.size += host.ranks.size();
  if (job.address.empty() && job.hosts.size() > 1) job.address = list.entries[0].address;
  list.variables.insert(list.variables.end(), options.variables.begin(), options.variables.end());
  job.variables =
      gather_variables(options.forwarding.value_or(Forwarding::settings), list.variables);
  if (job.restarts) job.variables.emplace_back("TUTTI_SURVIVE=1");
  job.binding = choose_binding(options);
  job.ssh = options.ssh.value_or("ssh") + options.ssh_arguments;
  if (job.agent.empty()) job.agent = std::filesystem::read_symlink("/proc/self/exe");

  if (!options.ignored.empty()) {
    warn(
        fmt::format("ignoring what does not apply to tutti: {}", fmt::join(options.ignored, ", ")));
  }
  if (options.shows_map) {
    for (const Host& host : job.hosts) {
      fmt::print(stderr, "tutti-run: {} runs ranks {}\n", host.name, fmt::join(host.ranks, " "));
    }
  }
  return job;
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
  try {
    const Options options = read_options(std::span(argv, argc).subspan(1));
    if (!options.answer.empty()) {
      fmt::print("{}", options.answer);
      return 0;
    }
    job = make_job(options);
  } catch (const std::exception& error) {
    fmt::print(stderr, "tutti-run: {}\n", error.what());
    return usage_error;
  }
  leave_outer_job();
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
