// Starts the agent of a host: as a child on this host, and over ssh on any other.
#pragma once

#include <sys/types.h>

#include "tools/run/agent.hpp"
#include "tools/run/job.hpp"

namespace tutti::run {

struct Connection {
  Site site;
  pid_t pid;  // of the agent or of ssh
  Channel channel;
};

Connection connect_to(const Host& host, const Job& job);

}  // namespace tutti::run
