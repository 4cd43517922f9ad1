// NCCL's variables, from the environment or else from its configuration files.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace tutti::nccl {

// Without the spaces round it. Empty if it is not set.
std::string variable(const char* name);
// The same in lower case.
std::string keyword(const char* name);
// NCCL ignores a value that is no number, so a job that has one must still run. It gets a warning.
std::optional<long> number(const char* name);

std::string lowered(std::string text);
// The parts of a list, without the spaces round them.
std::vector<std::string> items(const std::string& list, char separator);

}  // namespace tutti::nccl
