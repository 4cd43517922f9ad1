// The file that MLX_HOSTFILE names: a JSON array in rank order, of arrays of "ip:port".
#pragma once

#include "lib/settings/settings.hpp"

namespace tutti {

// Each rank's first address. There is at least one rank.
std::vector<HostAndPort> read_mlx_hostfile(const std::string& path);

}  // namespace tutti
