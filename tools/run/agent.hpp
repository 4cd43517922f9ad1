// The agent runs one host's ranks for the launcher. It is a process of its own even on the
// launcher's host, so that it can clear up after a launcher that was killed.
#pragma once

#include "tools/run/channel.hpp"

namespace tutti::run {

enum class Site {
  local,   // a child of the launcher: rank 0 inherits the launcher's stdin
  remote,  // reached over ssh: rank 0's stdin comes in messages
};

// Follows the launcher's orders until the ranks have ended or the channel closes.
void run_agent(Channel channel, Site site);

}  // namespace tutti::run
