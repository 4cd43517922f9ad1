// The hosts that a batch system has given to the job in which tutti-run is started.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tools/run/hostfile.hpp"

namespace tutti::run {

struct Allocation {
  std::string system;  // "Slurm", "PBS", "LSF" or "Grid Engine"
  std::vector<HostEntry> hosts;
  bool has_srun = false;
};

// Nothing outside an allocation. Also nothing, after a warning that says why, if it cannot be used.
// `has_ssh` says that the user has named a command which reaches other hosts.
std::optional<Allocation> find_allocation(bool has_ssh);

}  // namespace tutti::run
