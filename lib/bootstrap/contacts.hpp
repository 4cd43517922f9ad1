// How a replacement finds the job. A contact is a ticket that leads to a running rank, and the
// ranks leave theirs wherever the settings offer a place.
#pragma once

#include "lib/bootstrap/init.hpp"
#include "lib/bootstrap/root_address.hpp"

namespace tutti {

// Throws if the communicator takes no replacements.
std::string contact_of(const Roster& roster, int rank);
// Writes this rank's contact to the user's store, which may be called only in init.
void publish_contact(const Settings& settings, const Roster& roster);
// Rewrites the file of the `contacts` setting, if there is one.
void save_contacts(const ControlPlane& control);

std::vector<RootAddress> find_contacts(Init& init);

}  // namespace tutti
