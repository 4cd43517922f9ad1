// The ids that launchers and schedulers give a job. They keep apart two jobs that meet at one port.
//
// One job may also be put together from several batch jobs or steps, or have ranks that came by ssh
// and have no id. So a rank claims only the ids that seem to cover all its job's ranks, and two
// ranks are kept apart only if both claim an id of one kind.
#pragma once

#include "lib/bootstrap/host.hpp"
#include "lib/bootstrap/launchers/launch.hpp"

namespace tutti {

// The ids that this rank claims, each as "KIND=HASH".
std::vector<std::string> job_ids_of(const Launch& launch, const Settings& settings,
                                    const Host& host);
bool are_of_different_jobs(std::span<const std::string> one, std::span<const std::string> other);

}  // namespace tutti
