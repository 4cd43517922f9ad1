// A rank's child inherits the launcher's variables, and so does the program that a wrapper script
// starts. The difference is that a rank has called init. It leaves a mark that its children can see
// in /proc: a mapping of an empty memory file, whose name says which rank of which job it is. A
// variable would not serve, since setenv is not thread-safe and Python's os.environ would miss it.
#include <sys/mman.h>
#include <sys/stat.h>

#include "lib/bootstrap/ancestors.hpp"
#include "lib/bootstrap/launchers/launch.hpp"
#include "lib/bootstrap/launchers/variables.hpp"
#include "lib/os/descriptor.hpp"

namespace tutti {
namespace {

constexpr double next_job_seconds = 10;

// The variables that differ between a job and another that one of its ranks launches.
std::string job_in_environment() {
  std::string job = variable("TUTTI_ADDRESS");
  if (!job.empty()) return job;
  for (const char* name : {"MASTER_PORT", "TORCHELASTIC_RUN_ID", "MLX_HOSTFILE", "NCCL_PORT",
                           "PMIX_NAMESPACE", "FLUX_JOB_ID", "SLURM_JOB_ID", "SLURM_STEP_ID"}) {
    if (!variable(name).empty()) job += fmt::format("{}={} ", name, variable(name));
  }
  // MPICH's mpiexec names no job, but each has its own sockets.
  if (struct stat socket{};
      !variable("MPI_LOCALNRANKS").empty() && fstat(count_variable("PMI_FD"), &socket) == 0) {
    job += std::to_string(socket.st_ino);
  }
  return job;
}

// Empty if the environment describes no job.
std::string mark_of(const Launch& launch) {
  const std::string job = job_in_environment();
  if (job.empty() || launch.size == 1) return "";
  return fmt::format("tutti-rank-{}-of-{}-{:016x}", launch.rank, launch.size,
                     mix(mix(0, job), variable("TUTTI_NAME")));
}

// Whether the program has chosen a job of its own, and not left that to the environment.
bool has_own_job(const Settings& settings) {
  const auto is_own = [&](const char* key, const char* name) {
    const auto text = settings.texts.find(key);
    return text != settings.texts.end() && trimmed(text->second) != variable(name);
  };
  return settings.store || !settings.ticket.empty() || is_own("address", "TUTTI_ADDRESS") ||
         is_own("name", "TUTTI_NAME");
}

}  // namespace

void claim_rank(const Launch& launch, const Settings& settings, InitDeadline& deadline) {
  const std::string mark = mark_of(launch);
  if (mark.empty()) return;
  std::vector<std::string> relatives = lineage();
  if (relatives.empty()) return;
  const auto has_mark = [&](const std::string& process) {
    return !find_mapped_file(process, "memfd:" + mark).empty();
  };
  const std::string self = relatives.front();
  if (!settings.rejoin && !has_own_job(settings)) {
    std::ranges::copy(group_leaders(), std::back_inserter(relatives));
    std::erase(relatives, self);
    if (const auto owner = std::ranges::find_if(relatives, has_mark); owner != relatives.end()) {
      const std::string text = fmt::format(
          "this process has inherited the variables of process {}, which is already rank {} of {} "
          "(from {}); to run alone, set rank=0 and size=1; to meet the children of the other "
          "ranks, set name",
          *owner, launch.rank, launch.size, launch.launcher);
      // A rank that has no communicator left may be a driver that starts the next job on every
      // rank.
      if (has_thread(*owner, "tutti-service")) refuse("{}", text);
      deadline.shorten(next_job_seconds, text);
    }
  }
  if (has_mark(self)) return;
  // If a sandbox denies this, a child merely waits for its timeout.
  const Descriptor file([&] { return memfd_create(mark.c_str(), MFD_CLOEXEC); });
  if (file) std::ignore = mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE, file.get(), 0);
}

}  // namespace tutti
