// The algorithms of the collectives on device memory. Which one runs, and where it meets, depends
// only on the call's signature and on what the ranks agreed when they formed their circles.
#pragma once

#include "lib/gpu/relay.hpp"
#include "lib/gpu/script.hpp"

namespace tutti::device {

// `relay` is null if the circle is the whole communicator. `signature` goes into every leg.
void schedule(Script& script, const Layout& layout, const Settings& settings, Relay* relay,
              uint64_t signature);

}  // namespace tutti::device
