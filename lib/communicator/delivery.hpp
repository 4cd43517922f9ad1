// The wait, in destroy, for peers to take what was sent to them. A send may succeed while its bytes
// are still in this rank's socket or memory, and they would be lost with it.
#pragma once

#include "lib/engine/lane.hpp"

namespace tutti {

// The lanes must have been stopped. Waits up to `timeout` for a peer that is running, and returns
// why some peer will miss a message, if one will. A peer that has ended or is leaving wants none.
std::optional<Failure> await_delivery(ControlPlane& control, std::span<Lane* const> lanes);

}  // namespace tutti
