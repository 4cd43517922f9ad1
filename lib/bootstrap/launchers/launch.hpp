// This process's rank and size, and how it finds rank 0: from the settings, or else from a
// launcher.
#pragma once

#include "lib/bootstrap/stores/store.hpp"

namespace tutti {

struct Launch {
  std::string launcher;  // For messages.
  int rank = 0;
  int size = 1;
  bool one_host = false;  // Known before the ranks have met.

  // The way to rank 0 is the first of these three that is set.
  std::string ticket;
  std::unique_ptr<KeyValueStore> store;
  std::optional<HostAndPort> address;
  // If the user has not chosen the address: the other hosts on which rank 0 may be, the ports that
  // it takes if the first is busy, and what tells this job from another that has the same ports.
  std::vector<std::string> spare_hosts;
  std::vector<uint16_t> spare_ports;
  std::string job_name;
  // Set if the launcher has no store to spare, but may pass on one secret from rank 0.
  std::function<std::string()> share_secret;
  // The environment shows that ranks are on other hosts, which may have been given another address.
  bool shows_other_hosts = false;
  std::string lack;  // Why the launcher offers no way, if it offers none.

  [[nodiscard]] bool has_way() const { return !ticket.empty() || store || address; }
  [[nodiscard]] std::vector<std::string> root_hosts() const;
};

Launch find_launch(const Settings& settings, InitDeadline& deadline);

// The rest is for find_launch, and knows the launchers' variables and files.

// Whether the settings give a way to rank 0, which replaces the launcher's.
bool gives_way(const Settings& settings);
// A launch with the rank and the size that these variables hold.
Launch placed_by(const char* launcher, const char* rank, const char* size);
// What the innermost launcher round this process says, if there is one.
std::optional<Launch> ask_launcher(const Settings& settings, InitDeadline& deadline);
// Throws if a variable shows that there are other ranks, though no launcher's variables are
// complete.
void refuse_half_a_launcher();
// Adds the way to rank 0 that MASTER_ADDR and MASTER_PORT give.
Launch with_master_address(Launch launch, InitDeadline& deadline);
// Each rank's first address in the file that MLX_HOSTFILE names. A ring of one has none.
std::vector<HostAndPort> read_mlx_hostfile(const std::string& path);
// Marks this process as the launch's rank, for as long as it lives. If the launch is only inherited
// from a process that has that mark, this throws, or else shortens the deadline.
void claim_rank(const Launch& launch, const Settings& settings, InitDeadline& deadline);

}  // namespace tutti
