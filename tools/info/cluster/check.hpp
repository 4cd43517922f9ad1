// The check of a cluster, which every rank of a launcher's job runs.
#pragma once

#include "tools/info/cluster/measure.hpp"

namespace tutti::info::cluster {

// Only rank 0 gets the survey. Its limits count for all ranks. Throws if the ranks cannot meet.
std::optional<Survey> check(const Limits& limits);

}  // namespace tutti::info::cluster
