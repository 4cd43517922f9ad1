// What all the steps of one process's init share.
#pragma once

#include "lib/bootstrap/host.hpp"
#include "lib/bootstrap/launchers/launch.hpp"
#include "lib/membership/control_plane.hpp"

namespace tutti {

struct Init {
  const Settings& settings;
  Service& service;
  InitDeadline deadline{settings};
  const Launch launch = find_launch(settings, deadline);
  const Host host = Host::survey();
};

// The init of a replacement, in rejoin.cpp.
std::shared_ptr<ControlPlane> rejoin_job(Init& init);

}  // namespace tutti
