// What ranks tell tutti-run --restart, so that it can end and replace a rank that is stopped. Each
// report is a line on a pipe to the rank's agent (tools/run/agent.cpp), and names a process by a
// hash of its card. Under any other launcher these functions do nothing. Neither blocks.
#pragma once

#include "lib/control/roster.hpp"

namespace tutti {

void report_own_card(const Card& card);
// For a rank that was silent, and that the job has therefore left out. A rank that has destroyed
// its communicator is lost too, but must be left to finish.
void report_left_out(const Card& card);

}  // namespace tutti
