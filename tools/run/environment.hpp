// Which of the launcher's variables the ranks get.
#pragma once

#include <string>
#include <vector>

namespace tutti::run {

// Empty if the variable is not set.
std::string variable(const char* name);

// Unsets what ties this process to the job of another launcher, so that no rank inherits it.
void leave_outer_job();

enum class Forwarding {
  settings,    // tutti's, and OMP_NUM_THREADS
  allocation,  // all but those that describe this host, or its share of an allocation
  all,         // all but those that describe this host
};

// NAME=VALUE for each variable that is forwarded, and then for each NAME, PREFIX* or NAME=VALUE
// that is asked for.
std::vector<std::string> gather_variables(Forwarding forwarding,
                                          const std::vector<std::string>& asked);

}  // namespace tutti::run
