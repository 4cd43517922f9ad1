// The tuning file: the cost model's constants as tutti-tune measured them, in JSON.
#pragma once

#include <string>

#include "algorithms/cost.hpp"

namespace tutti {

// A constant that the file leaves out keeps its default.
Costs read_tuning(const std::string& path);
std::string tuning_text(Costs costs);
// Short, and equal for equal costs.
std::string fingerprint(Costs costs);

}  // namespace tutti
