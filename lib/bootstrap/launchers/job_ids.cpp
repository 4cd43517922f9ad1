#include "lib/bootstrap/launchers/job_ids.hpp"

#include <fmt/format.h>

#include <filesystem>
#include <fstream>
#include <iomanip>
#include <set>
#include <sstream>

#include "lib/bootstrap/launchers/variables.hpp"
#include "lib/bootstrap/resolver.hpp"

namespace tutti {
namespace {

// A launcher that numbers its processes. Its id covers the job if its numbers are the ranks.
struct NumberedLaunch {
  const char* id;
  const char* rank;
  const char* within = "";  // The id of the larger job in which `id` is unique.
};

constexpr auto numbered_launches = std::to_array<NumberedLaunch>({
    {"TORCHELASTIC_RUN_ID", "RANK"},
    {"SLURM_STEP_ID", "SLURM_PROCID", "SLURM_JOB_ID"},
    {"PMIX_NAMESPACE", "PMIX_RANK"},
    {"OMPI_MCA_ess_base_jobid", "OMPI_COMM_WORLD_RANK"},
    {"PMI_JOBID", "PMI_RANK"},
    {"PMI_KVSNAME", "PMI_RANK"},
    {"FLUX_JOB_ID", "FLUX_TASK_RANK"},
    {"PALS_APID", "PALS_RANKID"},
});

// A batch job. A count is 0 if the scheduler does not give it.
struct Allocation {
  const char* id;
  int64_t nodes = 0;
  int64_t tasks = 0;
};

// PBS_NODEFILE names a host once for each task.
Allocation pbs_allocation() {
  Allocation allocation{"PBS_JOBID"};
  const std::string path = variable("PBS_NODEFILE");
  if (std::error_code ignored; !std::filesystem::is_regular_file(path, ignored)) return allocation;
  std::ifstream file(path);
  std::set<std::string> hosts;
  for (std::string host; allocation.tasks < max_ranks && file >> std::setw(256) >> host;) {
    hosts.insert(host);
    ++allocation.tasks;
  }
  allocation.nodes = std::ssize(hosts);
  return allocation;
}

// LSB_MCPU_HOSTS is "HOST TASKS HOST TASKS ...".
Allocation lsf_allocation() {
  Allocation allocation{"LSB_JOBID"};
  std::istringstream words(variable("LSB_MCPU_HOSTS"));
  std::string host;
  for (int tasks = 0; words >> host >> tasks; ++allocation.nodes) allocation.tasks += tasks;
  return allocation;
}

std::vector<Allocation> allocations() {
  const int slurm_nodes = count_variable("SLURM_JOB_NUM_NODES");
  std::vector<Allocation> all{
      {"SLURM_JOB_ID", slurm_nodes > 0 ? slurm_nodes : count_variable("SLURM_NNODES"),
       count_variable("SLURM_NTASKS")},
      pbs_allocation(),
      lsf_allocation()};
  if (!variable("SGE_ROOT").empty()) {
    all.push_back({"JOB_ID", count_variable("NHOSTS"), count_variable("NSLOTS")});
  }
  return all;
}

bool meets_on_loopback(const Launch& launch) {
  const auto root =
      literal_address(launch.address ? launch.address->host : variable("MASTER_ADDR"));
  return root && root->is_loopback() && !launch.shows_other_hosts;
}

bool covers(const Allocation& allocation, const Launch& launch) {
  if (const int on_node = count_variable("LOCAL_WORLD_SIZE")) {
    return std::max<int64_t>(allocation.nodes, 1) * on_node >= launch.size;
  }
  // Separate batch jobs cannot count on getting the same node.
  if (meets_on_loopback(launch)) return true;
  const int64_t processes = allocation.tasks > 0 ? allocation.tasks : allocation.nodes;
  return processes == 0 || processes == launch.size;
}

// A secret or a ticket names a job already. So does a store, unless the ranks are those of
// WORLD_SIZE: PyTorch's store is then at MASTER_PORT, where another job may find it.
bool needs_job_ids(const Launch& launch, const Settings& settings) {
  if (!settings.secret.empty() || !launch.ticket.empty()) return false;
  return !launch.store || (variable("RANK") == std::to_string(launch.rank) &&
                           count_variable("WORLD_SIZE") == launch.size);
}

std::string_view kind_of(std::string_view id) { return id.substr(0, id.find('=')); }

}  // namespace

std::vector<std::string> job_ids_of(const Launch& launch, const Settings& settings,
                                    const Host& host) {
  if (!needs_job_ids(launch, settings)) return {};
  std::vector<std::string> ids;
  const auto claim = [&](const std::string& kind, const char* id, const char* within) {
    if (variable(id).empty()) return;
    ids.push_back(fmt::format("{}={:x}", kind, mix(mix(0, variable(within)), variable(id))));
  };
  for (const auto& [id, number, within] : numbered_launches) {
    if (variable(number).empty() || variable(number) == std::to_string(launch.rank)) {
      claim(id, id, within);
    }
  }
  for (const Allocation& allocation : allocations()) {
    if (!covers(allocation, launch)) continue;
    // The id of a batch job on one node says nothing about ranks on another.
    claim(fmt::format("{}@{:x}", allocation.id, allocation.nodes == 1 ? host.key : 0),
          allocation.id, "");
  }
  return ids;
}

bool are_of_different_jobs(std::span<const std::string> one, std::span<const std::string> other) {
  return std::ranges::any_of(one, [&](const std::string& id) {
    const auto theirs = std::ranges::find(other, kind_of(id), kind_of);
    return theirs != other.end() && *theirs != id;
  });
}

}  // namespace tutti
