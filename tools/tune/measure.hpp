// Measures the constants of the cost model on the job's own ranks.
#pragma once

#include "lib/communicator/communicator.hpp"

namespace tutti::tune {

// Collective, and the same on every rank. A kind of link that the job lacks keeps its default.
Costs measure_costs(Communicator& job);

}  // namespace tutti::tune
