// The check of a cluster, which every rank of a launcher's job runs.
#pragma once

#include "tools/info/cluster/measure.hpp"

namespace tutti::info::cluster {

// Only rank 0 gets the survey, and only its arguments count. `local_rank` says which of each host's
// ranks measures. Throws if the ranks cannot meet.
std::optional<Survey> check(const Limits& limits, int local_rank);

}  // namespace tutti::info::cluster
