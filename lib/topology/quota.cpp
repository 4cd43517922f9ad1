#include "lib/topology/quota.hpp"

#include <algorithm>
#include <fstream>
#include <string>

namespace tutti {
namespace {

// No limit is written as "max" in version 2, and as -1 in version 1.
std::optional<double> quota_of(const std::filesystem::path& cgroup) {
  double quota = 0;
  double period = 0;
  std::ifstream(cgroup / "cpu.max") >> quota >> period;
  std::ifstream(cgroup / "cpu.cfs_quota_us") >> quota;
  std::ifstream(cgroup / "cpu.cfs_period_us") >> period;
  return quota > 0 && period > 0 ? std::optional(quota / period) : std::nullopt;
}

}  // namespace

std::optional<double> cpu_quota(const std::filesystem::path& root) {
  std::optional<double> least;
  std::ifstream list(root / "proc/self/cgroup");
  for (std::string number, controllers, path; std::getline(list, number, ':') &&
                                              std::getline(list, controllers, ':') &&
                                              std::getline(list, path);) {
    const bool is_version_2 = controllers.empty();
    if (!is_version_2 && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    // In a container the mount may be the process's own cgroup, and the path then leads nowhere.
    std::filesystem::path cgroup = root / "sys/fs/cgroup" / (is_version_2 ? "" : "cpu");
    for (const std::filesystem::path& part : std::filesystem::path(path)) {
      cgroup /= part.relative_path();
      if (const auto quota = quota_of(cgroup)) least = std::min(*quota, least.value_or(*quota));
    }
  }
  return least;
}

}  // namespace tutti
