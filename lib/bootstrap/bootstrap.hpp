// How the ranks of a new communicator find each other. When these return, every rank's member is
// open at its process's service.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lib/control/endpoint.hpp"

namespace tutti {

// Takes the rank, the size and the way to meet from the settings, or else from a launcher.
std::shared_ptr<Member> join_job(const Settings& settings, Service& service);
// Ranks that are threads of this process.
std::vector<std::shared_ptr<Member>> join_threads(const Settings& settings, int size,
                                                  Service& service);
// Opens a free port, at which this process's next join_job with the ticket is rank 0.
std::string create_ticket(const Settings& settings);

}  // namespace tutti
