// The command line: tutti-run's own options, and those of mpirun and mpiexec.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tools/run/environment.hpp"
#include "tools/run/placement.hpp"

namespace tutti::run {

struct Options {
  Job job;  // as far as the options alone decide it
  Placement placement;
  std::optional<HostList> hosts, hostfile;
  bool avoids_this_host = false;
  std::optional<int> cpus_per_rank;
  Unit cpu = Unit::core;  // what that counts
  bool shows_map = false;
  std::vector<std::string> variables;  // as for -x
  std::optional<Forwarding> forwarding;
  std::optional<std::string> ssh;
  std::string ssh_arguments;
  std::vector<std::string> ignored;  // options that mean nothing here
  std::string answer;                // to --help or --version, which start nothing
};

// Overwrites the values of variables in `arguments`, where ps would show them.
Options read_options(std::span<char*> arguments);

}  // namespace tutti::run
