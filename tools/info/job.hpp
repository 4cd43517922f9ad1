// What each rank of a running job is doing. A process of the job hands over its rosters, with which
// every rank's service thread is asked for its report.
#pragma once

#include <optional>

namespace tutti::info {

// The communicators of one process, or else of all on this host. Each answer may take `timeout`.
void print_jobs(std::optional<int> process, double timeout);

}  // namespace tutti::info
