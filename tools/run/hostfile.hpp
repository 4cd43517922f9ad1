// Reads lists of hosts, in the forms that other launchers use, and places the ranks on them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tools/run/job.hpp"

namespace tutti::run {

constexpr int max_ranks = 1 << 20;

struct HostEntry {
  std::string name;
  int slots = 1;
  int max_slots = max_ranks;
  std::string address;  // at which the other hosts reach it, if the entry says
};

struct HostList {
  std::vector<HostEntry> entries;      // never empty
  std::vector<std::string> variables;  // as for -x
};

// "a:4,b:4"
HostList parse_hosts(const std::string& text);
// Open MPI's lines, MPICH's lines or mlx.launch's JSON.
HostList read_hostfile(const std::string& path);

// Fills each entry's slots in turn, and goes round again until there are `size` ranks; by default,
// once round.
std::vector<Host> place_ranks(const std::vector<HostEntry>& entries, std::optional<int> size);

}  // namespace tutti::run
