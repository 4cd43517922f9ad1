// Who this process is in its job, and how the job meets: from the settings, or else from a
// launcher.
#pragma once

#include "lib/rendezvous/noticeboard.hpp"

namespace tutti {

struct Launch {
  std::string launcher;  // For messages.
  int rank = 0;
  int size = 1;
  bool one_host = false;  // Known to be, before the ranks have met.
  // The way to meet is the first of these that is set.
  std::string ticket;
  std::unique_ptr<Noticeboard> noticeboard;
  std::optional<HostAndPort> address;
};

Launch find_launch(const Settings& settings);

}  // namespace tutti
