// Makes a part of a communicator. The part shares its parent's cards and listeners, so it costs a
// few small collectives and no bootstrap.
#pragma once

#include "lib/communicator/communicator.hpp"

namespace tutti {

// Refuses a change of those settings that took effect when the parent's ranks first met.
Settings settings_of_part(const Settings& parent, const Config* config);

// Refuses a list that is not one of the parent's ranks, each once, with this rank among them.
void check_members(const Communicator& parent, std::span<const int> ranks);

// This rank's control plane of the part. All of `ranks` must give the same new `id`.
std::shared_ptr<ControlPlane> open_part(Communicator& parent, std::span<const int> ranks,
                                        uint64_t id, double shortest_silence, Settings settings);

// Null for a negative color.
Communicator* split(Communicator& parent, int color, int key, const Config* config);
Communicator* split(Communicator& parent, int color, int key, Settings settings);

// Only `ranks` call this.
Communicator* create_group(Communicator& parent, std::span<const int> ranks, uint64_t tag,
                           const Config* config);

}  // namespace tutti
