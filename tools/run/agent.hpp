// The agent runs one host's ranks for the launcher. It is a process of its own even on the
// launcher's host, so that it can clear up after a launcher that was killed.
#pragma once

#include "tools/run/message_stream.hpp"

namespace tutti::run {

enum class Location {
  local,   // a child of the launcher: rank 0 inherits the launcher's stdin
  remote,  // reached over ssh: rank 0's stdin comes in messages
};

// Serves the launcher's messages until the ranks have ended or the stream closes.
void run_agent(MessageStream messages, Location location);

}  // namespace tutti::run
