// The launchers that tutti knows, and what their variables say.
#pragma once

#include "lib/bootstrap/launchers/launch.hpp"

namespace tutti {

// What the innermost launcher round this process says, if there is one.
std::optional<Launch> ask_launcher(const Settings& settings, InitDeadline& deadline);
// Throws if a variable shows that there are other ranks, though no launcher's are complete.
void refuse_half_a_launcher();
// Adds the way to meet that MASTER_ADDR and MASTER_PORT give.
Launch with_master_address(Launch launch);

}  // namespace tutti
