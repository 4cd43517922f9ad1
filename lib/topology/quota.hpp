// The share of CPU time that the cgroups of this process allow it.
#pragma once

#include <filesystem>
#include <optional>

namespace tutti {

// The least quota of the process's cgroup and of those above it, in CPUs. Both versions of cgroups
// are read, from /proc and /sys under `root`.
std::optional<double> cpu_quota(const std::filesystem::path& root = "/");

}  // namespace tutti
