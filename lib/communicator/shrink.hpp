// Makes a communicator of the ranks that are left, whether or not the old one has failed.
#pragma once

#include "lib/communicator/communicator.hpp"

namespace tutti {

Communicator* shrink(Communicator& parent, const Config* config);

}  // namespace tutti
