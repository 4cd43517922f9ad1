// The variables of Slurm, PBS, LSF and Grid Engine.
#include "tools/run/allocation.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>

#include "tools/run/connect.hpp"
#include "tools/run/environment.hpp"
#include "tools/run/placement.hpp"
#include "tools/run/text.hpp"

namespace tutti::run {
namespace {

// "rack[1-2]-n[07,09-10],login" is six nodes and one more.
std::vector<std::string> expand_node_list(std::string_view list) {
  std::vector<std::string> nodes;
  while (!list.empty()) {
    std::vector<std::string> names{""};
    while (!list.empty() && list[0] != ',') {
      const bool is_range = list[0] == '[';
      const size_t length = std::min(list.find_first_of(is_range ? "]" : "[,"), list.size());
      std::vector<std::string> endings;
      if (!is_range) endings.emplace_back(list.substr(0, length));
      for (const auto& range :
           split(std::string(is_range ? list.substr(1, length - 1) : ""), ',')) {
        const std::string low = range.substr(0, range.find('-'));
        const int first = parse_number(low, "node's number", 0, 1 << 30);
        const int last =
            parse_number(range.substr(range.find('-') + 1), "node's number", first, 1 << 30);
        if (nodes.size() + names.size() * (endings.size() + last - first) > max_ranks) {
          refuse("there are more than {} nodes", max_ranks);
        }
        for (int i = first; i <= last; ++i) endings.push_back(fmt::format("{:0{}}", i, low.size()));
      }
      for (const std::string& start : std::exchange(names, {})) {
        for (const std::string& ending : endings) names.push_back(start + ending);
      }
      list.remove_prefix(std::min(length + (is_range ? 1 : 0), list.size()));
    }
    nodes.insert(nodes.end(), names.begin(), names.end());
    if (!list.empty()) list.remove_prefix(1);
  }
  return nodes;
}

// SLURM_TASKS_PER_NODE reads "2(x3),1" for three nodes with two tasks and one with one.
HostList read_slurm(const std::string& node_list) {
  HostList list = parse_hosts(fmt::to_string(fmt::join(expand_node_list(node_list), ",")));
  auto node = list.entries.begin();
  for (const std::string& item : split(variable("SLURM_TASKS_PER_NODE"), ',')) {
    int tasks = 0, nodes = 1;
    std::istringstream numbers(item);
    numbers >> tasks;
    if (numbers.ignore(2).good()) numbers >> nodes;
    for (; nodes > 0 && node != list.entries.end(); --nodes) {
      node++->slots = std::clamp(tasks, 1, max_ranks);
    }
  }
  return list;
}

// "a 4 b 2"
HostList read_lsf(const std::string& pairs) {
  std::string hosts;
  for (const std::string& word : split(pairs, ' ')) hosts += (is_digits(word) ? ":" : ",") + word;
  return parse_hosts(hosts);
}

struct BatchSystem {
  std::string_view name;
  const char* variable;
  HostList (*read)(const std::string& value);
};

constexpr auto batch_systems = std::to_array<BatchSystem>({
    {"Slurm", "SLURM_JOB_NODELIST", read_slurm},
    {"Slurm", "SLURM_NODELIST", read_slurm},
    {"PBS", "PBS_NODEFILE", read_hostfile},
    {"LSF", "LSB_MCPU_HOSTS", read_lsf},
    {"LSF", "LSB_DJOB_HOSTFILE", read_hostfile},
    {"Grid Engine", "PE_HOSTFILE", read_hostfile},
});

// A launcher may have started a copy of this command on each host. A shell from `srun --pty` is a
// task too, but the only one that reads commands.
bool is_task_of_a_launcher() {
  const auto is_set = [](const char* name) { return !variable(name).empty(); };
  return std::ranges::any_of(std::array{"TUTTI_RANK", "LOCAL_RANK", "PMIX_RANK", "PMI_RANK"},
                             is_set) ||
         (is_set("SLURM_STEP_NUM_TASKS") && !is_set("SLURM_PTY_PORT"));
}

bool is_on_path(const std::string& program) {
  return std::ranges::any_of(split(variable("PATH"), ':'), [&](const std::string& folder) {
    return access(fmt::format("{}/{}", folder, program).c_str(), X_OK) == 0;
  });
}

Allocation read_allocation(const BatchSystem& system, bool has_ssh) {
  const HostList list = at(system.variable, [&] { return system.read(variable(system.variable)); });
  Allocation allocation{std::string(system.name), merged_by_host(list.entries)};
  const bool is_slurm = system.name == "Slurm";
  if (allocation.hosts.size() == 1) {
    // A job's script runs on its first host, whatever that is called. Only salloc's shell may not.
    std::string& name = allocation.hosts[0].name;
    if (!is_slurm || is_task_of_a_launcher() || is_this_host(name)) {
      name = "localhost";
      return allocation;
    }
  }
  if (is_task_of_a_launcher()) refuse("another launcher has started tutti-run");
  allocation.has_srun = is_slurm && !has_ssh;
  if (allocation.has_srun && !is_on_path("srun")) refuse("srun is not on the PATH");
  return allocation;
}

}  // namespace

std::optional<Allocation> find_allocation(bool has_ssh) {
  for (const BatchSystem& system : batch_systems) {
    if (variable(system.variable).empty()) continue;
    try {
      return read_allocation(system, has_ssh);
    } catch (const std::exception& error) {
      warn(fmt::format("all ranks run on this host, and not across the {} allocation: {}",
                       system.name, error.what()));
      break;
    }
  }
  return std::nullopt;
}

}  // namespace tutti::run
