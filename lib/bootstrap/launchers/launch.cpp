#include "lib/bootstrap/launchers/launch.hpp"

namespace tutti {
namespace {

// The launcher fills in what the settings leave out. Its way to rank 0 serves only the job that it
// started.
Launch find_place(const Settings& settings, bool has_way, InitDeadline& deadline) {
  const bool placed = settings.size && (settings.rank || settings.size == 1);
  if (!placed || (!has_way && settings.size > 1)) {
    if (std::optional<Launch> launch = ask_launcher(settings, deadline)) {
      const int rank = settings.rank.value_or(launch->rank);
      const int size = settings.size.value_or(launch->size);
      if (rank == launch->rank && size == launch->size) return std::move(*launch);
      return with_master_address({"the settings and " + launch->launcher, rank, size}, deadline);
    }
  }
  if (placed) {
    Launch launch{"the settings", settings.rank.value_or(0), *settings.size};
    if (has_way || launch.size == 1) return launch;
    return with_master_address(std::move(launch), deadline);
  }
  refuse_half_a_launcher();
  if (settings.rank || settings.size || has_way) {
    refuse("set both rank and size, or start this process with a launcher");
  }
  if (settings.strict) refuse("strict is set, but no launcher has started this process");
  return {"no launcher"};
}

}  // namespace

std::vector<std::string> Launch::root_hosts() const {
  std::vector<std::string> hosts = spare_hosts;
  if (address) hosts.insert(hosts.begin(), address->host);
  return hosts;
}

bool gives_way(const Settings& settings) {
  return !settings.ticket.empty() || settings.store || settings.address ||
         (settings.rejoin && !settings.contacts.empty());
}

Launch find_launch(const Settings& settings, InitDeadline& deadline) {
  const bool has_way = gives_way(settings);
  Launch launch = find_place(settings, has_way, deadline);
  if (has_way) {
    launch = {launch.launcher, launch.rank, launch.size, launch.one_host, settings.ticket};
    if (settings.store) launch.store = open_user_store(*settings.store, deadline);
    launch.address = settings.address;
  }
  if (launch.rank >= launch.size) {
    refuse("rank is {}, but size is {} (from {})", launch.rank, launch.size, launch.launcher);
  }
  if (launch.size > 1 && !launch.has_way() && !has_way) {
    refuse("{} ranks (from {}) have no way to meet: {}; set address or ticket, or give a store",
           launch.size, launch.launcher, launch.lack);
  }
  claim_rank(launch, settings, deadline);
  return launch;
}

}  // namespace tutti
