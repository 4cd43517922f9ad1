// What the user asks tutti-run to do.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tools/run/cores.hpp"

namespace tutti::run {

struct Host {
  std::string name;  // as ssh takes it: an address, a name or an alias, perhaps after user@
  std::vector<int> ranks;
};

struct Job {
  std::vector<std::string> command;
  int size = 0;
  std::vector<Host> hosts;             // each host once, and rank 0's first
  std::string address;                 // of rank 0's host; found if empty
  std::vector<std::string> variables;  // NAME=VALUE, for every rank
  std::string directory;               // empty for the launcher's
  Binding binding = Binding::share;
  std::optional<int> restarts;  // for each rank, in a job that survives
  bool tag = false;
  double grace = 2;
  int silence = 60;
  std::string ssh = "ssh";  // a shell reads it
  std::string agent;        // where tutti-run lies on the other hosts
};

}  // namespace tutti::run
