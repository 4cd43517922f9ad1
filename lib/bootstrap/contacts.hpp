// How a process that is to replace a lost rank finds the job. A contact is a ticket that leads to
// a running rank, and the ranks leave theirs wherever the settings offer a place.
#pragma once

#include "lib/bootstrap/launchers/launch.hpp"
#include "lib/bootstrap/root_address.hpp"
#include "lib/control/endpoint.hpp"

namespace tutti {

// Throws if the communicator takes no replacements.
std::string contact_of(const Roster& roster, int rank);
// In init only, since it calls the caller's store.
void post_contact(const Member& member);
// Rewrites the file of the `contacts` setting, if there is one.
void save_contacts(const Member& member);

std::vector<RootAddress> find_contacts(const Launch& launch, const Settings& settings,
                                       const Host& host, InitDeadline& deadline);

}  // namespace tutti
