// Who this process is in its job, and how the job meets: from the settings, or else from a
// launcher.
#pragma once

#include "lib/bootstrap/stores/store.hpp"

namespace tutti {

struct Launch {
  std::string launcher;  // For messages.
  int rank = 0;
  int size = 1;
  bool one_host = false;  // Known to be, before the ranks have met.

  // The way to meet is the first of these three that is set.
  std::string ticket;
  std::unique_ptr<KeyValueStore> store;
  std::optional<HostAndPort> address;
  // Where nobody has chosen the address's port: those that rank 0 takes if it is busy, and what
  // tells this job from another that has the same ones.
  std::vector<uint16_t> spare_ports;
  std::string job_name;
  std::string lack;  // Why the launcher offers no way, if it offers none.

  [[nodiscard]] bool has_way() const { return !ticket.empty() || store || address; }
};

Launch find_launch(const Settings& settings, InitDeadline& deadline);

}  // namespace tutti
