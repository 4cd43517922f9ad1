#include "lib/rendezvous/launch.hpp"

#include "lib/base/log.hpp"

namespace tutti {

Launch find_launch(const Settings& settings) {
  const bool has_way = !settings.ticket.empty() || settings.store || settings.address;
  if (!settings.rank && !settings.size && !has_way) {
    if (settings.strict) refuse("strict is set, but no launcher has started this process");
    return {"no launcher"};
  }
  if (!settings.size || (!settings.rank && settings.size != 1)) {
    refuse("set both rank and size, or start this process with a launcher");
  }
  Launch launch{"the settings", settings.rank.value_or(0), *settings.size};
  if (launch.rank >= launch.size) refuse("rank is {}, but size is {}", launch.rank, launch.size);
  if (launch.size > 1 && !has_way) {
    refuse("{} ranks have no way to meet; set address or ticket, or give a store", launch.size);
  }
  launch.ticket = settings.ticket;
  if (settings.store) launch.noticeboard = open_callers_store(*settings.store);
  launch.address = settings.address;
  return launch;
}

}  // namespace tutti
