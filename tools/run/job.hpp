// What the user asks tutti-run to do.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tools/run/cores.hpp"

namespace tutti::run {

constexpr int max_ranks = 1 << 20;

struct Host {
  std::string name;  // as ssh takes it: an address, a name or an alias, perhaps after user@
  int port = 0;      // of its sshd; 0 leaves the choice to ssh
  std::vector<int> ranks;
};

struct Job {
  std::vector<std::string> command;
  int size = 0;
  std::vector<Host> hosts;             // each host once, and rank 0's first
  std::string allocation;              // the batch system that gave the hosts, if one did
  std::string address;                 // of rank 0's host; found if empty
  std::vector<std::string> variables;  // NAME=VALUE, for every rank
  std::string directory;               // empty for the launcher's
  Binding binding;
  std::optional<int> restarts;  // for each rank, in a job that survives
  bool tag = false;
  double grace = 2;
  int silence = 60;
  int timeout = 0;          // in seconds; 0 for none
  bool uses_srun = false;   // to reach the other hosts, in place of ssh
  std::string ssh = "ssh";  // a shell reads it
  std::string agent;        // where tutti-run lies on the other hosts
};

}  // namespace tutti::run
