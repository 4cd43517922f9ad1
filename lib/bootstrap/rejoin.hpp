// The init of a process that takes a lost rank's number. It gets the job's roster from any rank
// that answers, applies, and waits until the survivors admit it.
#pragma once

#include "lib/bootstrap/launchers/launch.hpp"
#include "lib/control/endpoint.hpp"

namespace tutti {

std::shared_ptr<Member> rejoin_job(const Launch& launch, const Settings& settings, Service& service,
                                   InitDeadline& deadline);

}  // namespace tutti
