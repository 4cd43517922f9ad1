// Makes a part of a communicator. The part shares its parent's cards and listeners, so it costs two
// small collectives and no rendezvous.
#pragma once

#include "lib/engine/communicator.hpp"

namespace tutti {

// Null for a negative color.
Communicator* split(Communicator& parent, int color, int key, const Config* config);
Communicator* split(Communicator& parent, int color, int key, Settings settings);

}  // namespace tutti
