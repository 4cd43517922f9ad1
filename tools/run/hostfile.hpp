// Reads lists of hosts, in the forms that other launchers and batch systems use.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tools/run/job.hpp"

namespace tutti::run {

struct HostEntry {
  std::string name;
  int slots = 1;
  int max_slots = max_ranks;
  int port = 0;
  std::string address;  // at which the other hosts reach it, if the entry says
};

struct HostList {
  std::vector<HostEntry> entries;      // never empty
  std::vector<std::string> variables;  // as for -x
};

// "a:4,b:4"
HostList parse_hosts(const std::string& text);
// The lines of Open MPI, MPICH, PBS or Grid Engine, or mlx.launch's JSON.
HostList read_hostfile(const std::string& path);
// As when mpirun gets both --hostfile and --host: the hosts and slots of `wanted`, and all else
// about them from `list`.
HostList select_hosts(HostList list, const HostList& wanted);

}  // namespace tutti::run
