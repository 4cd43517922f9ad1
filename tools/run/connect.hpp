// Starts the agent of a host: as a child on this host, and through ssh or srun on any other.
#pragma once

#include <sys/types.h>

#include "tools/run/agent.hpp"
#include "tools/run/job.hpp"

namespace tutti::run {

struct Connection {
  Location location;
  pid_t pid;  // of the agent, or of ssh or srun
  MessageStream messages;
};

// Whether a name, as ssh would take it, means this host and this user.
bool is_this_host(const std::string& name);

Connection connect_to(const Host& host, const Job& job);

}  // namespace tutti::run
