// How the ranks of a new communicator find each other. When these return, every rank's control
// plane is open. See docs/internals/bootstrap.md.
#pragma once

#include "lib/membership/control_plane.hpp"

namespace tutti {

// Takes the rank, the size and the way to rank 0 from the settings, or else from a launcher.
std::shared_ptr<ControlPlane> join_job(const Settings& settings, Service& service);
// For ranks that are threads of this process, and so need no exchange.
std::vector<std::shared_ptr<ControlPlane>> join_threads(const Settings& settings, int size,
                                                        Service& service);
// Opens a free port, at which this process's next join_job with the ticket is rank 0.
std::string create_ticket(const Settings& settings);
// Opens a free port, at which a thread brings together the ranks of one join_job.
std::string create_unique_id(const Settings& settings);

}  // namespace tutti
