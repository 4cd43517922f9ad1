// Places the ranks on the hosts.
#pragma once

#include <optional>
#include <vector>

#include "tools/run/hostfile.hpp"

namespace tutti::run {

// mpirun's words: by slot a host is filled before the next, and by node the hosts take turns.
enum class Order { by_slot, by_node };

struct Placement {
  std::optional<int> size;       // by default, the number of slots
  std::optional<int> per_host;   // replaces each host's slots
  std::optional<Order> mapping;  // decides how many ranks each host gets; by slot by default
  std::optional<Order> ranking;  // decides which ranks those are; by default as they are mapped
  bool oversubscribe = true;     // more ranks than slots go round the hosts again
};

std::vector<Host> place_ranks(std::vector<HostEntry> entries, const Placement& placement);

// The entries' hosts, each once with the slots of all its entries.
std::vector<HostEntry> merged_by_host(const std::vector<HostEntry>& entries);

}  // namespace tutti::run
